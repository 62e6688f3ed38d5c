// JSON (RFC 8259): a strict reader, and a writer. A value is built from the inside out:
//   Json::object({{"text", "hi"}, {"ids", Json::array(ids.begin(), ids.end())}}).text()
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace qnn_llama {

// Bad syntax, a missing key and a wrong type each throw an Error that names the key. Its code is
// the one given to parse(), and kInvalidArgument for a value that was built.
class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;
  static constexpr int kMaxDepth = 64;

  // As in Python, a repeated key keeps its first place and its last value. Strings are not checked
  // for valid UTF-8.
  static Json parse(std::string_view text, Code code = Code::kBadFile);

  Json() = default;  // null
  Json(bool value) : type_(Type::kBool), number_(value) {}
  // A fraction is written with 6 digits. JSON has no infinity and no NaN, so those become null.
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Json(Number value)
      : type_(std::isfinite(value) ? Type::kNumber : Type::kNull),
        number_(static_cast<double>(value)),
        string_(cat(+value)) {}
  Json(std::string value) : type_(Type::kString), string_(std::move(value)) {}
  Json(std::string_view value) : Json(std::string(value)) {}
  Json(const char* value) : Json(std::string(value)) {}

  static Json object(Members members);
  template <typename Iterator>
  static Json array(Iterator first, Iterator last) {
    Json list = array({});
    for (; first != last; ++first) list.push_back(*first);
    return list;
  }
  static Json array(std::vector<Json> items);

  bool is_null() const { return type_ == Type::kNull; }
  bool is_bool() const { return type_ == Type::kBool; }
  bool is_number() const { return type_ == Type::kNumber; }
  // Whether it is a number without fraction or exponent, which Python reads as an int.
  bool is_integer() const { return is_number() && string_.find_first_of(".eE") == string_.npos; }
  bool is_string() const { return type_ == Type::kString; }
  bool is_array() const { return type_ == Type::kArray; }
  bool is_object() const { return type_ == Type::kObject; }

  bool boolean() const;
  double number() const;
  int64_t integer(int64_t min = INT32_MIN, int64_t max = INT32_MAX) const;
  const std::string& string() const;
  const std::vector<Json>& array() const;
  const std::vector<Json>& members() const;  // an object's values in file order; see key()

  const Json& operator[](std::string_view key) const;
  const Json* find(std::string_view key) const;    // nullptr if the key is absent or null
  const Json* member(std::string_view key) const;  // nullptr only if the key is absent

  // The key under which this value, or the array that holds it, stands.
  const std::string& key() const { return key_; }

  void set(std::string key, Json value);  // replaces an object's member in place, or appends it
  void erase(std::string_view key);
  void push_back(Json item);

  // Without white space. A number is written as it was read.
  std::string text() const;

 private:
  class Parser;
  enum class Type { kNull, kBool, kNumber, kString, kArray, kObject };

  void expect(Type type, const char* name) const;
  void write(std::string& out) const;

  Type type_ = Type::kNull;
  Code code_ = Code::kInvalidArgument;
  double number_ = 0;
  std::string key_;
  std::string string_;  // or a number's text
  std::vector<Json> children_;
};

}  // namespace qnn_llama

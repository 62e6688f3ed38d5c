// Reads an object of a request, so that every error names its place and no key goes unread.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace qnn_llama {

// The places of a request's keys that had no effect, such as "messages[].sender". Each is listed
// once, and the list is short.
class IgnoredKeys {
 public:
  void add(std::string_view place);
  const std::vector<std::string>& places() const { return places_; }

 private:
  std::vector<std::string> places_;
};

// A key that is null counts as absent. One that is neither known nor unsupported is ignored.
class Fields {
 public:
  using Keys = std::vector<std::string_view>;
  // A key that would change the answer. It is accepted only as an empty list or string, or with
  // the value that asks for nothing, given as JSON.
  struct Unsupported {
    std::string_view key, harmless = "null";
  };

  // `path` is the object's place, such as "messages[2]", and empty for the request itself.
  Fields(IgnoredKeys& ignored, const Json& json, std::string path, const Keys& known,
         std::initializer_list<Unsupported> unsupported = {});
  Fields(const Fields& parent, const Json& json, std::string path, const Keys& known,
         std::initializer_list<Unsupported> unsupported = {})
      : Fields(parent.ignored_, json, std::move(path), known, unsupported) {}

  [[noreturn]] static void refuse(const std::string& place, const std::string& why,
                                  const std::string& fix = "see docs/chat.md for the format") {
    throw Error(Code::kInvalidArgument,
                cat(place.empty() ? "the request" : cat("'", place, "'"), " ", why), fix);
  }

  std::string place(std::string_view key) const {
    return cat(path_, path_.empty() ? "" : ".", key);
  }
  std::string place(std::string_view key, size_t index) const {
    return cat(place(key), "[", index, "]");
  }

  const Json& json() const { return json_; }
  const Json* find(std::string_view key) const { return json_.find(key); }
  // The first of these keys that the object has, or else the last.
  std::string_view first_of(const Keys& spellings) const;

  // The object under `key`, or at an index of the list there.
  Fields object(std::string_view key, const Keys& known,
                std::initializer_list<Unsupported> unsupported = {}) const {
    return {*this, (*this)[key], place(key), known, unsupported};
  }
  Fields item(std::string_view key, size_t index, const Keys& known,
              std::initializer_list<Unsupported> unsupported = {}) const {
    return {*this, list(key)[index], place(key, index), known, unsupported};
  }

  const Json& operator[](std::string_view key) const {
    if (!find(key)) refuse(place(key), "is missing");
    return *find(key);
  }

  const std::string& string(std::string_view key) const {
    return checked(key, &Json::is_string, "a string").string();
  }
  const std::vector<Json>& list(std::string_view key, size_t limit = SIZE_MAX) const {
    const std::vector<Json>& items = checked(key, &Json::is_array, "a list").array();
    if (items.size() <= limit) return items;
    refuse(place(key), cat("has ", items.size(), " items, and the limit is ", limit), "shorten it");
  }

  bool boolean(std::string_view key, bool absent) const {
    return find(key) ? checked(key, &Json::is_bool, "true or false").boolean() : absent;
  }
  float real(std::string_view key, float absent, double min, double max) const {
    return find(key) ? static_cast<float>(within(key, min, max)) : absent;
  }
  int32_t whole(std::string_view key, int32_t absent, int32_t min, int32_t max = INT32_MAX) const {
    if (!find(key)) return absent;
    const double value = within(key, min, max);
    if (value != std::floor(value)) refuse(place(key), "is not a whole number");
    return static_cast<int32_t>(value);
  }

  // For a key that may be absent, and otherwise has one value, as "type" often does.
  void expect(std::string_view key, std::string_view only) const {
    if (!find(key) || string(key) == only) return;
    refuse(place(key), cat("is '", string(key).substr(0, 80), "', which is not supported"),
           cat("use '", only, "'"));
  }

 private:
  const Json& checked(std::string_view key, bool (Json::*is)() const, const char* type) const {
    const Json& value = (*this)[key];
    if (!(value.*is)()) refuse(place(key), cat("is not ", type));
    return value;
  }

  template <typename Number>
  double within(std::string_view key, Number min, Number max) const {
    const double value = checked(key, &Json::is_number, "a number").number();
    if (value >= min && value <= max) return value;
    refuse(place(key), cat("is ", value), cat("choose a value from ", min, " to ", max));
  }

  IgnoredKeys& ignored_;
  const Json& json_;
  const std::string path_;
};

}  // namespace qnn_llama

#include "base/json.h"

#include <locale>
#include <map>
#include <sstream>

namespace qnn_llama {

namespace {

// Every element of an array gets a copy of its key, so that copy is kept short.
constexpr size_t kInheritedKey = 32;

// The characters with a short escape, and the letters of those.
constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t/", kEscapes = "\"\\bfnrt/";

void write_string(std::string_view text, std::string& out) {
  out += '"';
  for (const char c : text) {
    if (static_cast<unsigned char>(c) >= 0x20 && c != '"' && c != '\\') {
      out += c;
    } else if (const size_t i = kEscaped.find(c); i != std::string_view::npos) {
      out += {'\\', kEscapes[i]};
    } else {
      out += {'\\', 'u', '0', '0', "01"[c >> 4], "0123456789abcdef"[c & 15]};
    }
  }
  out += '"';
}

}  // namespace

class Json::Parser {
 public:
  Parser(std::string_view text, Code code) : text_(text), code_(code) {}

  Json document() {
    Json root = value("", 0);
    skip_space();
    if (at_ != text_.size()) fail("text after the value");
    return root;
  }

 private:
  [[noreturn]] void fail(const char* what) const {
    throw Error(code_, cat("invalid JSON at byte ", at_, ": ", what));
  }

  char peek() const { return at_ < text_.size() ? text_[at_] : '\0'; }

  bool take(std::string_view word) {
    if (text_.substr(at_, word.size()) != word) return false;
    at_ += word.size();
    return true;
  }

  void skip_space() {
    while (peek() == ' ' || peek() == '\n' || peek() == '\r' || peek() == '\t') ++at_;
  }

  bool take_mark(std::string_view mark) {
    skip_space();
    return take(mark);
  }

  Json value(std::string key, int depth) {
    if (depth > kMaxDepth) fail("nested too deeply");
    Json out;
    out.code_ = code_;
    out.key_ = std::move(key);
    if (take_mark("{")) {
      object(out, depth);
    } else if (take("[")) {
      array(out, depth);
    } else if (take("\"")) {
      out.type_ = Type::kString;
      out.string_ = string();
    } else if (take("true")) {
      out.type_ = Type::kBool;
      out.number_ = 1;
    } else if (take("false")) {
      out.type_ = Type::kBool;
    } else if (!take("null")) {
      out.type_ = Type::kNumber;
      const size_t start = at_;
      out.number_ = number();
      out.string_ = text_.substr(start, at_ - start);
    }
    return out;
  }

  void object(Json& out, int depth) {
    out.type_ = Type::kObject;
    if (take_mark("}")) return;
    std::map<std::string, size_t> places;
    do {
      if (!take_mark("\"")) fail("expected a key");
      std::string key = string();
      if (!take_mark(":")) fail("expected ':'");
      const auto [place, is_new] = places.emplace(key, out.children_.size());
      if (is_new) out.children_.emplace_back();
      out.children_[place->second] = value(std::move(key), depth + 1);
    } while (take_mark(","));
    if (!take("}")) fail("expected ',' or '}'");
  }

  void array(Json& out, int depth) {
    out.type_ = Type::kArray;
    if (take_mark("]")) return;
    do {
      out.children_.push_back(value(out.key_.substr(0, kInheritedKey), depth + 1));
    } while (take_mark(","));
    if (!take("]")) fail("expected ',' or ']'");
  }

  void digits() {
    const size_t start = at_;
    while (peek() >= '0' && peek() <= '9') ++at_;
    if (at_ == start) fail("expected a value");
  }

  double number() {
    const size_t start = at_;
    take("-");
    if (!take("0")) digits();
    if (take(".")) digits();
    if (take("e") || take("E")) {
      if (!take("+")) take("-");
      digits();
    }
    // strtod would follow the app's locale, and Android's from_chars takes no doubles.
    std::istringstream stream(std::string(text_.substr(start, at_ - start)));
    stream.imbue(std::locale::classic());
    double result = 0;
    if (!(stream >> result)) fail("a number out of range");
    return result;
  }

  // Reads from after the opening quote.
  std::string string() {
    std::string out;
    while (!take("\"")) {
      if (static_cast<unsigned char>(peek()) < 0x20) fail("an unterminated string");
      if (take("\\u")) {
        append_utf8(code_point(), out);
      } else if (take("\\")) {
        const size_t escape = kEscapes.find(peek());
        if (escape == std::string_view::npos) fail("an unknown escape");
        out += kEscaped[escape];
        ++at_;
      } else {
        out += text_[at_++];
      }
    }
    return out;
  }

  uint32_t hex4() {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i, ++at_) {
      const size_t digit = std::string_view("0123456789abcdefABCDEF").find(peek());
      if (digit == std::string_view::npos) fail("expected four hex digits");
      result = result * 16 + static_cast<uint32_t>(digit < 16 ? digit : digit - 6);
    }
    return result;
  }

  uint32_t code_point() {
    const uint32_t high = hex4();
    if (high < 0xD800 || high > 0xDFFF) return high;
    const uint32_t low = high < 0xDC00 && take("\\u") ? hex4() : 0;
    if (low < 0xDC00 || low > 0xDFFF) fail("a lone surrogate");
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
  }

  static void append_utf8(uint32_t code, std::string& out) {
    static constexpr uint32_t kLead[] = {0x00, 0xC0, 0xE0, 0xF0};
    int tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    out += static_cast<char>(kLead[tail] | code >> (6 * tail));
    while (tail-- > 0) out += static_cast<char>(0x80 | (code >> (6 * tail) & 0x3F));
  }

  std::string_view text_;
  Code code_;
  size_t at_ = 0;
};

Json Json::parse(std::string_view text, Code code) { return Parser(text, code).document(); }

Json Json::object(Members members) {
  Json result;
  result.type_ = Type::kObject;
  for (auto& [key, value] : members) result.set(std::move(key), std::move(value));
  return result;
}

Json Json::array(std::vector<Json> items) {
  Json result;
  result.type_ = Type::kArray;
  for (Json& item : items) result.push_back(std::move(item));
  return result;
}

void Json::expect(Type type, const char* name) const {
  if (type_ != type) throw Error(code_, cat("'", key_, "' is not ", name));
}

bool Json::boolean() const {
  expect(Type::kBool, "true or false");
  return number_ != 0;
}

double Json::number() const {
  expect(Type::kNumber, "a number");
  return number_;
}

int64_t Json::integer(int64_t min, int64_t max) const {
  const double value = number();
  const bool exact = std::fabs(value) <= 0x1p53 && value == std::floor(value);
  if (!exact || static_cast<int64_t>(value) < min || static_cast<int64_t>(value) > max) {
    throw Error(code_,
                cat("'", key_, "' is ", value, ", not a whole number from ", min, " to ", max));
  }
  return static_cast<int64_t>(value);
}

const std::string& Json::string() const {
  expect(Type::kString, "a string");
  return string_;
}

const std::vector<Json>& Json::array() const {
  expect(Type::kArray, "a list");
  return children_;
}

const std::vector<Json>& Json::members() const {
  expect(Type::kObject, "an object");
  return children_;
}

const Json& Json::operator[](std::string_view key) const {
  if (const Json* value = member(key)) return *value;
  throw Error(code_, cat("'", key_, key_.empty() ? "" : ".", key, "' is missing"));
}

const Json* Json::find(std::string_view key) const {
  const Json* value = member(key);
  return value && !value->is_null() ? value : nullptr;
}

const Json* Json::member(std::string_view key) const {
  for (const Json& value : members()) {
    if (value.key_ == key) return &value;
  }
  return nullptr;
}

void Json::set(std::string key, Json value) {
  const Json* old = member(key);
  value.key_ = std::move(key);
  (old ? children_[old - children_.data()] : children_.emplace_back()) = std::move(value);
}

void Json::erase(std::string_view key) {
  if (const Json* old = member(key)) children_.erase(children_.begin() + (old - children_.data()));
}

void Json::push_back(Json item) {
  expect(Type::kArray, "a list");
  item.key_ = key_.substr(0, kInheritedKey);
  children_.push_back(std::move(item));
}

std::string Json::text() const {
  std::string out;
  write(out);
  return out;
}

void Json::write(std::string& out) const {
  if (is_string()) return write_string(string_, out);
  if (!is_array() && !is_object()) {
    out += is_number() ? string_ : is_null() ? "null" : boolean() ? "true" : "false";
    return;
  }
  out += is_array() ? '[' : '{';
  for (const Json& child : children_) {
    if (&child != children_.data()) out += ',';
    if (is_object()) {
      write_string(child.key_, out);
      out += ':';
    }
    child.write(out);
  }
  out += is_array() ? ']' : '}';
}

}  // namespace qnn_llama

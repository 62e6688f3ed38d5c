// Python's str, in which each character knows whether it is quoted: whether it came from a user or
// a tool, and so may never be part of a control token.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace qnn_llama::jinja {

struct Char {
  Char(uint32_t code, bool quoted = false) : code(code), quoted(quoted) {}
  bool is_space() const;  // as str.isspace

  uint32_t code : 31;
  uint32_t quoted : 1;
};

// Comparisons ignore what is quoted.
class Text {
 public:
  static constexpr size_t kNowhere = SIZE_MAX;

  Text() = default;
  // Invalid UTF-8 is read as U+FFFD.
  Text(std::string_view utf8, bool quoted = false) { add(utf8, quoted); }
  Text(Text&&) = default;  // and no copies, which would not be counted
  Text& operator=(Text&&) = default;

  size_t size() const { return chars_.size(); }
  Char operator[](size_t at) const { return chars_[at]; }
  auto begin() const { return chars_.begin(); }
  auto end() const { return chars_.end(); }

  void add(Char c);
  void add(std::string_view utf8, bool quoted = false);
  void add(const Text& other, size_t begin = 0, size_t end = kNowhere);
  Text part(size_t begin, size_t end = kNowhere) const;

  int compare(const Text& other) const;
  bool has_at(size_t at, const Text& other) const;
  size_t find(const Text& other, size_t from = 0) const;
  size_t rfind(const Text& other, size_t end) const;  // the last match that ends by `end`
  std::string utf8() const;

 private:
  void count_growth(size_t count) const;

  std::vector<Char> chars_;
};

}  // namespace qnn_llama::jinja

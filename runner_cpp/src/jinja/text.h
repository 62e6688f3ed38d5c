// Python's str, in which each character knows its source, which decides the tokens that it may be
// part of.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace qnn_llama::jinja {

enum class Source : uint32_t {
  kTemplate,
  kTrusted,    // a system or assistant message, which spells no control token
  kUntrusted,  // a user, a tool or a tool's definition, which spells no mark either
};

struct Char {
  Char(uint32_t code, Source source = Source::kTemplate) : code(code), source(source) {}
  bool is_space() const;  // as str.isspace

  uint32_t code : 30;
  Source source : 2;
};

// Comparisons ignore the source, except that a search finds no mark in untrusted text.
class Text {
 public:
  static constexpr size_t kNowhere = SIZE_MAX;

  Text() = default;
  // Invalid UTF-8 is read as U+FFFD.
  Text(std::string_view utf8, Source source = Source::kTemplate) { add(utf8, source); }
  Text(Text&&) = default;  // and no copies, which would not be counted
  Text& operator=(Text&&) = default;

  size_t size() const { return chars_.size(); }
  Char operator[](size_t at) const { return chars_[at]; }
  auto begin() const { return chars_.begin(); }
  auto end() const { return chars_.end(); }

  // The least trusted source among the characters of a range.
  Source source(size_t begin = 0, size_t end = kNowhere) const;

  void add(Char c);
  void add(std::string_view utf8, Source source = Source::kTemplate);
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

#include "jinja/text.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

// How many characters of `part` stand in `text` from `at` on.
size_t matching(const Text& text, size_t at, const Text& part) {
  size_t count = 0;
  const size_t most = std::min(text.size() - at, part.size());
  while (count < most && text[at + count].code == part[count].code) ++count;
  Rendering::count_characters(count + 1);
  return count;
}

}  // namespace

bool Char::is_space() const {
  constexpr std::u32string_view kOthers = U"\x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (code >= 9 && code <= 13) || (code >= 0x1C && code <= ' ') ||
         (code >= 0x2000 && code <= 0x200A) || kOthers.find(code) != kOthers.npos;
}

void Text::count_growth(size_t count) const {
  if (size() + count > kMaxCharacters) {
    throw Error(
        Code::kTooLong,
        cat("the prompt is too long: the chat has more than ", kMaxCharacters, " characters"),
        "shorten the conversation");
  }
  Rendering::count_characters(count);
}

void Text::add(Char c) {
  count_growth(1);
  chars_.push_back(c);
}

void Text::add(std::string_view utf8, Source source) {
  const std::string valid = utf8::repaired(utf8);
  for (size_t at = 0; at < valid.size();) add(Char(utf8::next(valid, at), source));
}

void Text::add(const Text& other, size_t begin, size_t end) {
  end = std::min(end, other.size());
  if (begin >= end) return;
  count_growth(end - begin);
  chars_.insert(chars_.end(), other.begin() + begin, other.begin() + end);
}

Text Text::part(size_t begin, size_t end) const {
  Text result;
  result.add(*this, begin, end);
  return result;
}

int Text::compare(const Text& other) const {
  const size_t at = matching(*this, 0, other);
  const auto code = [at](const Text& text) { return at < text.size() ? int(text[at].code) : -1; };
  return code(*this) - code(other);
}

Source Text::source(size_t begin, size_t end) const {
  Source least = Source::kTemplate;
  for (size_t at = begin; at < std::min(end, size()); ++at) {
    least = std::max<Source>(least, Source(chars_[at].source));
  }
  return least;
}

// A template that looks for a mark in a user's message would act on a forged one: Qwen3's takes a
// message between the marks of a result for a tool's, and then keeps earlier reasoning.
bool Text::has_at(size_t at, const Text& other) const {
  if (at > size() || matching(*this, at, other) != other.size()) return false;
  return source(at, at + other.size()) != Source::kUntrusted ||
         other.source() == Source::kUntrusted || !Rendering::holds_mark(other.utf8());
}

size_t Text::find(const Text& other, size_t from) const {
  for (size_t at = from; at <= size(); ++at) {
    if (has_at(at, other)) return at;
  }
  return kNowhere;
}

size_t Text::rfind(const Text& other, size_t end) const {
  for (size_t after = end + 1; after-- > other.size();) {
    if (has_at(after - other.size(), other)) return after - other.size();
  }
  return kNowhere;
}

std::string Text::utf8() const {
  Rendering::count_characters(size());
  std::string result;
  for (const Char c : chars_) utf8::append(c.code, result);
  return result;
}

}  // namespace qnn_llama::jinja

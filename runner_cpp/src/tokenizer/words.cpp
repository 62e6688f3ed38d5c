#include "tokenizer/words.h"

#include <algorithm>

#include "base/utf8.h"

namespace qnn_llama {
namespace {

constexpr uint16_t kLetter = Unicode::kLetter, kNumber = Unicode::kNumber, kSpace = Unicode::kSpace;
constexpr uint16_t kClasses = kLetter | kNumber | kSpace;
constexpr uint16_t kOther = 0;  // [^\s\p{L}\p{N}]

bool is_newline(char c) { return c == '\r' || c == '\n'; }

// Measures the first word of a text that is not empty. Each method is one regular expression, or
// one of its alternatives, and then gives 0 if that does not match.
class FirstWord {
 public:
  FirstWord(const Unicode& unicode, std::string_view text) : unicode_(unicode), text_(text) {
    utf8::next(text_, second_);
  }

  // 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
  size_t gpt2() const {
    if (const size_t size = contraction(false)) return size;
    const size_t start = text_[0] == ' ' ? 1 : 0;
    const uint16_t kind = class_at(start);
    return kind == kSpace ? spaces() : run(start, kind);
  }

  // (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,digits}
  //     | ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  size_t llama3(int digits) const {
    if (const size_t size = contraction(true)) return size;
    const uint16_t kind = class_at(0);
    if (kind == kLetter) return run(0, kLetter);
    if (kind == kNumber) {
      size_t end = second_;
      while (--digits > 0 && class_at(end) == kNumber) utf8::next(text_, end);
      return end;
    }
    if (!is_newline(text_[0]) && class_at(second_) == kLetter) return run(second_, kLetter);
    return symbols_or_spaces("\r\n");
  }

  // [^\r\n\p{L}\p{N}]?U*L+|[^\r\n\p{L}\p{N}]?U+L*|\p{N}
  //     | ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+
  // where U is the class kUpper, and L is kLower.
  size_t tekken() const {
    const uint16_t kind = class_at(0);
    if (kind == kNumber) return second_;
    const size_t start = kind == kLetter || is_newline(text_[0]) ? 0 : second_;
    if (const size_t end = ending_in_lower(start)) return end;
    if (const size_t end = ending_in_lower(0)) return end;  // a mark is in L too
    const size_t end = unicode_.skip(text_, start, Unicode::kUpper);
    return end > start ? end : symbols_or_spaces("\r\n/");
  }

  // A digit or a run of them, or all up to the next digit.
  size_t digits(bool individual) const {
    const size_t others = unicode_.skip(text_, 0, Unicode::kDigit, 0);
    return others > 0 ? others : individual ? second_ : unicode_.skip(text_, 0, Unicode::kDigit);
  }

  size_t up_to_metaspace() const { return std::min(text_.find(kMetaspace, 1), text_.size()); }

 private:
  // The end of the text counts as a space.
  uint16_t class_at(size_t at) const {
    return at < text_.size() ? unicode_.properties(utf8::next(text_, at)) & kClasses : kSpace;
  }

  size_t run(size_t at, uint16_t kind) const { return unicode_.skip(text_, at, kClasses, kind); }

  // The end of U*L+ from `start`. Where no L follows, U* gives back up to its last one that is an
  // L.
  size_t ending_in_lower(size_t start) const {
    size_t end =
        unicode_.skip(text_, unicode_.skip(text_, start, Unicode::kUpper), Unicode::kLower);
    for (size_t before = end; end > start; end = before) {
      if (unicode_.properties(utf8::previous(text_, before)) & Unicode::kLower) return end;
    }
    return 0;
  }

  //  ?[^\s\p{L}\p{N}]+[trailing]*|\s*[\r\n]+|\s+(?!\S)|\s+
  size_t symbols_or_spaces(std::string_view trailing) const {
    if (const size_t start = text_[0] == ' ' ? 1 : 0; class_at(start) != kSpace) {
      const size_t end = run(start, kOther);
      if (end > start) return std::min(text_.find_first_not_of(trailing, end), text_.size());
    }
    const size_t last_newline = text_.substr(0, run(0, kSpace)).find_last_of("\r\n");
    return last_newline == std::string_view::npos ? spaces() : last_newline + 1;
  }

  size_t contraction(bool any_case) const {
    if (text_[0] != '\'') return 0;
    const auto same = [&](char lower, char c) {
      return c == lower || (any_case && c == lower - 'a' + 'A');
    };
    for (std::string_view ending : {"s", "t", "re", "ve", "m", "ll", "d"}) {
      const std::string_view given = text_.substr(1, ending.size());
      if (std::equal(ending.begin(), ending.end(), given.begin(), given.end(), same)) {
        return 1 + ending.size();
      }
    }
    constexpr std::string_view kLongS = "'\xC5\xBF";  // U+017F, whose case folds to s
    return any_case && text_.substr(0, kLongS.size()) == kLongS ? kLongS.size() : 0;
  }

  // \s+(?!\S)|\s+, which leaves the last of several spaces to the next word.
  size_t spaces() const {
    size_t end = std::max(run(0, kSpace), second_);
    if (end > second_ && end < text_.size()) utf8::previous(text_, end);
    return end;
  }

  const Unicode& unicode_;
  std::string_view text_;
  size_t second_ = 0;  // where the second character starts
};

size_t word_size(SplitStep step, const FirstWord& word) {
  switch (step) {
    case SplitStep::kGpt2:
      return word.gpt2();
    case SplitStep::kLlama3:
      return word.llama3(3);
    case SplitStep::kQwen2:
      return word.llama3(1);
    case SplitStep::kTekken:
      return word.tekken();
    case SplitStep::kDigits:
      return word.digits(true);
    case SplitStep::kDigitRuns:
      return word.digits(false);
    default:
      return word.up_to_metaspace();
  }
}

}  // namespace

void append_with_metaspaces(std::string_view text, std::string& out) {
  for (char c : text) c == ' ' ? out += kMetaspace : out += c;
}

void WordSplitter::apply(size_t index, std::string_view text, bool at_start, size_t inserted) {
  if (index == tables_.steps().size()) return on_word_(text, inserted);
  std::string& rewritten = rewritten_[index];
  switch (const SplitStep step = tables_.steps()[index]) {
    case SplitStep::kPrefixSpace:
      rewritten.assign(text[0] == ' ' ? "" : " ").append(text);
      return apply(index + 1, rewritten, at_start, inserted + (text[0] != ' '));

    case SplitStep::kMetaspaceAlways:
    case SplitStep::kMetaspaceFirst:
    case SplitStep::kMetaspaceNever: {
      const bool wants_space =
          step == SplitStep::kMetaspaceAlways || (step == SplitStep::kMetaspaceFirst && at_start);
      const bool has_space = text[0] == ' ' || text.substr(0, kMetaspace.size()) == kMetaspace;
      rewritten = wants_space && !has_space ? kMetaspace : "";
      append_with_metaspaces(text, rewritten);
      return apply(index + 1, rewritten, at_start, inserted + (wants_space && !has_space));
    }

    default:
      for (; !text.empty(); at_start = false) {
        const size_t size = word_size(step, FirstWord(tables_.unicode(), text));
        const std::string_view word = text.substr(0, size);
        const size_t own = inserted ? std::min(inserted, utf8::length(word)) : 0;
        apply(index + 1, word, at_start, own);
        inserted -= own;
        text.remove_prefix(size);
      }
  }
}

}  // namespace qnn_llama

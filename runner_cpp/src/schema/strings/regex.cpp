#include "schema/strings/regex.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace qnn_llama::schema {
namespace {

using Range = Character::Range;

constexpr size_t kMaxBytes = 8192;
constexpr int kMaxNesting = 32;
constexpr int32_t kLast = utf8::kCodePoints - 1;

CharSet sorted(CharSet ranges) {
  std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.low < b.low; });
  CharSet set;
  for (const Range range : ranges) {
    if (set.empty() || range.low > set.back().high + 1) set.push_back(range);
    set.back().high = std::max(set.back().high, range.high);
  }
  return set;
}

CharSet complement(const CharSet& set) {
  CharSet others;
  int32_t low = 0;
  for (const Range range : set) {
    if (low < range.low) others.push_back({low, range.low - 1});
    low = range.high + 1;
  }
  if (low <= kLast) others.push_back({low, kLast});
  return others;
}

CharSet only(int32_t character) { return {{character, character}}; }
bool is_single(const CharSet& set) { return set.size() == 1 && set[0].low == set[0].high; }

CharSet spaces() {
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

[[noreturn]] void fail(const std::string& what) {
  throw Error(Code::kInvalidArgument, "it has " + what);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Regex parse() {
    Regex regex = choice(0);
    if (!at_end()) fail("a ) that closes nothing");
    return regex;
  }

 private:
  bool at_end() const { return at_ == text_.size(); }
  bool sees(std::string_view next) const { return text_.substr(at_, next.size()) == next; }
  bool take(std::string_view next) {
    if (!sees(next)) return false;
    at_ += next.size();
    return true;
  }
  int32_t character() {
    if (at_end()) fail("an unfinished group, class or escape");
    return utf8::next(text_, at_);
  }

  Regex choice(int nesting) {
    if (nesting > kMaxNesting) fail(cat("groups that nest over ", kMaxNesting, " deep"));
    Regex options(Regex::kChoice);
    do {
      Regex& sequence = options.parts.emplace_back(Regex::kSequence);
      while (!at_end() && !sees("|") && !sees(")")) {
        sequence.parts.push_back(repeated(atom(nesting)));
      }
    } while (take("|"));
    return options;
  }

  Regex repeated(Regex part) {
    const auto counts = quantifier();
    if (!counts) return part;
    if (sees("+")) fail("a possessive quantifier");
    take("?");  // a lazy quantifier matches the same texts
    Regex repeat(Regex::kRepeat);
    repeat.parts.push_back(std::move(part));
    repeat.min = counts->first, repeat.max = counts->second;
    if (repeat.min > repeat.max) fail("a repeat whose counts are out of order");
    return repeat;
  }

  // A brace that starts no counts is a plain character.
  std::optional<std::pair<uint32_t, uint32_t>> quantifier() {
    if (take("*")) return {{0, kUnbounded}};
    if (take("+")) return {{1, kUnbounded}};
    if (take("?")) return {{0, 1}};
    const size_t start = at_;
    if (take("{")) {
      const auto min = count(), max = take(",") ? count() : min;
      if ((min || max) && take("}")) return {{min.value_or(0), max.value_or(kUnbounded)}};
    }
    at_ = start;
    return std::nullopt;
  }

  std::optional<uint32_t> count() {
    std::optional<uint32_t> value;
    for (; !at_end() && text_[at_] >= '0' && text_[at_] <= '9'; ++at_) {
      value = std::min<uint64_t>(value.value_or(0) * 10ull + (text_[at_] - '0'), kUnbounded - 1);
    }
    return value;
  }

  Regex atom(int nesting) {
    if (quantifier()) fail("a quantifier with nothing to repeat");
    if (take("(")) return group(nesting);
    if (take("[")) return bracketed();
    if (take("^") || take("\\A")) return Regex::kStart;
    if (take("$") || take("\\Z") || take("\\z")) return Regex::kEnd;
    if (take("\\b") || take("\\B")) {
      Regex boundary(Regex::kWordBoundary);
      boundary.negated = text_[at_ - 1] == 'B';
      return boundary;
    }
    if (take(".")) {
      return complement(flags_.dot_all ? CharSet()
                                       : CharSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    }
    return cased(member());
  }

  Regex group(int nesting) {
    const Flags outer = flags_;
    Regex whole(Regex::kSequence);
    if (take("?=") || take("?!")) {
      whole.kind = Regex::kLookahead;
      whole.negated = text_[at_ - 1] == '!';
    } else if (sees("?<=") || sees("?<!")) {
      fail("a lookbehind");
    } else if (sees("?P=")) {
      fail("a back-reference");
    } else if (take("?<") || take("?P<")) {
      while (character() != '>') continue;
    } else if (take("?")) {
      read_flags();
      if (take(")")) return whole;  // they hold for the rest of the group around them
      if (!take(":")) fail("a kind of group or a flag other than i and s");
    }
    whole.parts.push_back(choice(nesting + 1));
    if (!take(")")) fail("a ( that is not closed");
    flags_ = outer;
    return whole;
  }

  void read_flags() {
    while (take("i") || take("s")) {
      (text_[at_ - 1] == 'i' ? flags_.ignore_case : flags_.dot_all) = true;
    }
  }

  CharSet bracketed() {
    const bool negated = take("^");
    CharSet ranges;
    // ECMAScript has [] and [^], and for Python the first ] is a member. A second ] tells which.
    const size_t bracket = text_.find_first_of("[]", at_ + 1);
    if (bracket != text_.npos && text_[bracket] == ']' && take("]")) ranges = only(']');
    while (!take("]")) {
      if (sees("[:") && text_.find(":]", at_ + 2) == text_.find(']', at_) - 1) {
        fail("a POSIX class");
      }
      CharSet first = member();
      if (is_single(first) && !sees("-]") && take("-")) {
        const CharSet last = member();
        if (is_single(last)) {
          if (last[0].low < first[0].low) fail("a range that is out of order");
          first[0].high = last[0].low;
        } else {  // as in [+-\d]
          ranges.insert(ranges.end(), last.begin(), last.end());
          ranges.push_back({'-', '-'});
        }
      }
      ranges.insert(ranges.end(), first.begin(), first.end());
    }
    const CharSet set = cased(std::move(ranges));
    return negated ? complement(set) : set;
  }

  // A character or an escape, inside a class or outside.
  CharSet member() {
    if (!take("\\")) return only(literal(character()));
    const int32_t letter = character();
    switch (letter) {
      case 'd':
        return {{'0', '9'}};
      case 'D':
        return complement({{'0', '9'}});
      case 'w':
        return word_characters();
      case 'W':
        return complement(word_characters());
      case 's':
        return spaces();
      case 'S':
        return complement(spaces());
      case 'c':
        return only(character() % 32);
      case 'x':
        return only(literal(code_point(2)));
      case 'u':
        return only(literal(code_point(4)));
      case 'U':
        return only(literal(code_point(8)));
      case 'p':
      case 'P':
        fail("a Unicode property");
    }
    if (letter >= 0x80) return only(literal(letter));
    if (const size_t i = std::string_view("abtnvfr").find(letter); i != text_.npos) {
      return only('\a' + i);  // their codes are in this order
    }
    if (letter == '0' && !count()) return only(0);
    if (letter == 'k' || (letter >= '1' && letter <= '9')) fail("a back-reference");
    if (letter != '_' && contains(word_characters(), letter)) {
      fail(cat("the unknown escape \\", char(letter)));
    }
    return only(letter);
  }

  // `digits` hex digits or any number in braces, and then the rest of a surrogate pair.
  int32_t code_point(int digits) {
    const bool braces = take("{");
    int32_t value = 0;
    for (int i = 0; braces ? !take("}") : i < digits; ++i) value = with_hex_digit(value);
    if (value < 0xD800 || value > 0xDFFF) return value;
    int32_t second = 0;
    if (value < 0xDC00 && take("\\u")) {
      for (int i = 0; i < 4; ++i) second = with_hex_digit(second);
    }
    if (second >= 0xDC00 && second <= 0xDFFF) {
      return 0x10000 + (value - 0xD800) * 0x400 + (second - 0xDC00);
    }
    fail("half of a surrogate pair");
  }

  int32_t with_hex_digit(int32_t value) {
    const size_t digit = std::u32string_view(U"0123456789abcdefABCDEF").find(character());
    if (digit == text_.npos || value > kLast / 16) fail("an escape that is no code point");
    return value * 16 + (digit < 16 ? digit : digit - 6);
  }

  int32_t literal(int32_t character) const {
    if (flags_.ignore_case && character >= 0x80) fail("the flag i beside letters beyond ASCII");
    return character;
  }

  // Adds the other case of each letter, if the flags ask for that.
  CharSet cased(CharSet ranges) const {
    ranges = sorted(std::move(ranges));
    if (!flags_.ignore_case) return ranges;
    CharSet both = ranges;
    for (int32_t lower = 'a', upper = 'A'; lower <= 'z'; ++lower, ++upper) {
      if (contains(ranges, lower) || contains(ranges, upper)) {
        both.insert(both.end(), {{lower, lower}, {upper, upper}});
      }
    }
    return sorted(std::move(both));
  }

  struct Flags {
    bool ignore_case = false, dot_all = false;
  };

  const std::string_view text_;
  size_t at_ = 0;
  Flags flags_;
};

}  // namespace

bool contains(const CharSet& set, char32_t character) {
  const auto below = [character](Range range) { return range.high < int32_t(character); };
  const auto found = std::partition_point(set.begin(), set.end(), below);
  return found != set.end() && found->low <= int32_t(character);
}

const CharSet& word_characters() {
  static const CharSet set = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return set;
}

Regex parse_regex(std::string_view pattern) {
  if (pattern.size() > kMaxBytes) fail(cat("over ", kMaxBytes, " bytes"));
  if (utf8::repaired(pattern) != pattern) fail("bytes that are not UTF-8");
  return Parser(pattern).parse();
}

std::string exact_pattern(std::string_view text) {
  std::string pattern = "^";
  for (const char byte : text) {
    if (std::string_view("\\^$.|?*+()[]{}").find(byte) != text.npos) pattern += '\\';
    pattern += byte;
  }
  return pattern + "$";
}

}  // namespace qnn_llama::schema

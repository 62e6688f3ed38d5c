// Parses the regular expressions of `pattern`: ECMAScript's, with the spellings that Python adds.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "schema/lexers.h"

namespace qnn_llama::schema {

constexpr uint32_t kUnbounded = UINT32_MAX;

using CharSet = std::vector<Character::Range>;  // sorted, and apart from each other

bool contains(const CharSet& set, char32_t character);
const CharSet& word_characters();

struct Regex {
  enum Kind { kCharacter, kSequence, kChoice, kRepeat, kStart, kEnd, kWordBoundary, kLookahead };

  Regex(Kind kind, std::vector<Regex> parts = {}) : kind(kind), parts(std::move(parts)) {}
  Regex(CharSet set) : kind(kCharacter), set(std::move(set)) {}

  Kind kind;
  std::vector<Regex> parts;
  CharSet set;
  uint32_t min = 0, max = kUnbounded;  // of a repeat
  bool negated = false;                // of a word boundary or a lookahead
};

// Throws an Error that says what it cannot read, such as "it has a back-reference".
Regex parse_regex(std::string_view pattern);

// The pattern that only `text` matches.
std::string exact_pattern(std::string_view text);

}  // namespace qnn_llama::schema

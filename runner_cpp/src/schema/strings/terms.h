// Regular expressions as terms that have derivatives (Brzozowski, 1964).
//
// A term is a condition on the whole rest of a text, and its derivative by a character is the
// condition on what follows that character. Terms have `and` and `not`, so lookaheads, several
// patterns at once and negated ones need nothing of their own. Equal terms have one number, which
// lets them serve as the states of an automaton.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "schema/strings/regex.h"

namespace qnn_llama::schema {

class Terms {
 public:
  using Term = char32_t;
  using List = std::u32string;
  static constexpr Term kNever = 0, kAlways = 1;

  // What came before the rest of the text.
  enum Before : uint8_t { kNothing, kWordCharacter, kOtherCharacter };
  // A derivative by this is kAlways if the text may end here, and else kNever.
  static constexpr char32_t kEndOfText = 0x110000;

  // Each method counts its steps in `steps`, and throws an Error once they pass `limit`.
  Terms(size_t& steps, size_t limit);

  Term search(const Regex& regex);  // the text has a match, anywhere
  Term all_of(const List& terms) { return join(kAnd, terms); }
  Term negated(Term term);
  Term derive(Term term, Before before, char32_t character, int depth = 0);

  Before after(char32_t character) const;
  // Characters that are in the same of these sets have the same derivatives.
  const std::vector<CharSet>& sets() const { return sets_; }
  void count(size_t steps);

 private:
  enum Kind : char32_t { kConstant, kCharacter, kOr, kAnd, kNot, kLoop, kAfter };

  Term make(Kind kind, const List& parts);
  Term any_of(const List& terms) { return join(kOr, terms); }
  Term join(Kind kind, const List& terms);
  Term character(const CharSet& set, Term next);
  Term then(const Regex& regex, Term next);
  Term repeat(const Regex& regex, Term next);
  Term loop(const Regex& body, Term next);
  Term without(Term term, Term loop, std::map<Term, Term>& done, int depth);
  void check_depth(int depth) const;

  size_t& steps_;
  const size_t limit_;
  std::unordered_map<List, Term> numbers_;  // by a term's kind, followed by its parts
  std::vector<const List*> terms_;
  std::vector<Term> loops_;  // what each stands for
  std::vector<CharSet> sets_;
  std::map<List, char32_t> set_numbers_;
  std::unordered_map<uint64_t, Term> derivatives_;
  bool has_word_boundary_ = false;
};

}  // namespace qnn_llama::schema

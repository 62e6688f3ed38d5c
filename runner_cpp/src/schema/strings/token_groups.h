// Finds the tokens that keep a string within a pattern, without a look at most of them.
//
// Tokens are grouped by their first character and by the alphabet of the others, such as the small
// letters. A pattern mostly takes all texts of an alphabet up to some length, and none beyond it.
// Only the tokens that this leaves open are run through the automaton.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/token_mask.h"
#include "schema/strings/automaton.h"
#include "schema/vocabulary.h"

namespace qnn_llama::schema {

class TokenGroups {
 public:
  TokenGroups(const Tokenizer& tokenizer, int size, const Vocabulary& vocabulary);

  // Allows the grouped tokens after which the string can end, within `room` characters from here.
  void allow(const Automaton& automaton, Automaton::State state, uint32_t room, TokenMask& mask);
  // The latest results are kept, by their automaton's address. Call this once that may be reused.
  void forget();

  // The other tokens that stay within a string: those with an escape, a rare space or a part of a
  // character.
  const TokenTrie& ungrouped() const { return ungrouped_; }

 private:
  // The tokens of a group whose tails have one length.
  struct Row {
    std::vector<int32_t> ids;
    std::u32string tails;  // one after another
  };
  struct Group {
    char32_t head;  // 0 for the tokens that start beyond ASCII, which are all tail
    size_t alphabet;
    size_t size;
    std::vector<Row> rows;                  // by length
    std::optional<TokenMask> short_tokens;  // of a large group, so that they are allowed at once
  };
  // From a state, all tails of an alphabet up to `sure` characters fit, and none over `possible`.
  struct Reach {
    Automaton::State state;
    uint32_t room;
    size_t alphabet;
    uint32_t sure, possible;
  };

  struct Result {
    const Automaton* automaton;
    Automaton::State state;
    uint32_t room;
    TokenMask tokens;
  };

  void find(const Automaton& automaton, Automaton::State state, uint32_t room, TokenMask& mask);
  Reach reach(const Automaton& automaton, Automaton::State state, uint32_t room, size_t alphabet);

  std::vector<Group> groups_;
  TokenTrie ungrouped_;
  const TokenMask none_;
  std::vector<Result> results_;  // the latest first
  std::vector<Reach> reaches_;   // those of the mask at hand
  std::vector<Automaton::State> states_, next_states_;
};

}  // namespace qnn_llama::schema

// A tokenizer's tokens, arranged so that a mask needs to look at few of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/token_mask.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama::schema {

class TokenTrie {
 public:
  using Token = std::pair<std::string_view, int32_t>;  // its bytes, which are not empty, and its id

  TokenTrie() = default;
  explicit TokenTrie(std::vector<Token> tokens);

  size_t depth() const { return depth_; }

  // Allows the tokens whose every byte `step` takes, from `states[0]` on. There must be room for
  // depth() more states. A refused byte rules out all tokens below it at once.
  template <typename State, typename Step>
  void walk(State* states, Step step, TokenMask& mask) const {
    for (size_t at = 0; at + 1 < nodes_.size();) {
      const Node& node = nodes_[at];
      if (!step(states[node.depth] = states[node.depth - 1], node.byte)) {
        at = node.end;
        continue;
      }
      for (uint32_t i = node.first_id, end = nodes_[++at].first_id; i < end; ++i)
        mask.allow(ids_[i]);
    }
  }

  // Forbids the tokens of which `step` refuses a byte, and looks no further where `is_safe` holds.
  template <typename State, typename Step, typename IsSafe>
  void prune(State* states, Step step, IsSafe is_safe, TokenMask& mask) const {
    for (size_t at = 0; at + 1 < nodes_.size();) {
      const Node& node = nodes_[at];
      if (step(states[node.depth] = states[node.depth - 1], node.byte)) {
        at = is_safe(states[node.depth]) ? node.end : at + 1;
        continue;
      }
      at = node.end;
      for (uint32_t i = node.first_id; i < nodes_[at].first_id; ++i) mask.forbid(ids_[i]);
    }
  }

  // The longest token that starts `text`; one without bytes if there is none.
  Token longest(std::string_view text) const;

 private:
  // In depth-first order. The last one only ends the ids of the one before.
  struct Node {
    uint32_t end;       // the first node that is not below this one
    uint32_t first_id;  // in ids_, of the tokens that end here
    uint32_t depth;
    uint8_t byte;
  };

  std::vector<Node> nodes_;
  std::vector<int32_t> ids_;
  size_t depth_ = 0;
};

// Some tokens, as a list and as a trie.
struct TokenSet {
  TokenSet(const Tokenizer& tokenizer, std::vector<int32_t> token_ids);

  std::vector<int32_t> ids;
  TokenTrie trie;
};

// Nearly all tokens may come inside a string, and there only their length matters. So those masks
// are made once, as with llguidance's slices and XGrammar's context-independent tokens.
struct Vocabulary {
  static constexpr uint32_t kLongest = 128;  // characters

  Vocabulary(const Tokenizer& tokenizer, int size, const std::vector<int32_t>& stop_ids);

  TokenMask all;
  std::vector<int32_t> stops, controls;  // no id is in both
  TokenTrie text;                        // all other tokens that have bytes
  // Of those, for each n up to kLongest, the ones that add at most n characters to a string.
  std::vector<TokenMask> within_string;
  TokenTrie beyond_string;  // and the ones that close it, or are longer
};

}  // namespace qnn_llama::schema

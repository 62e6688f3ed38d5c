// Closes a reply's thinking in time for an answer, by writing the closing mark in the model's
// place.
#pragma once

#include <cstdint>
#include <vector>

#include "prompt/chat.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

class ThinkingBudget {
 public:
  // `budget` is negative if the request sets none. `room` is the most tokens that the reply may
  // have.
  ThinkingBudget(const Tokenizer& tokenizer, const ThinkingFormat& marks, int budget, int room);

  // The token to take in place of `drawn`, while the reply is in its thinking. `written` counts the
  // tokens before it, and `ends_reply` says whether `drawn` is a stop id.
  int32_t replace(int32_t drawn, int written, bool ends_reply);

  // Whether there is no room for any thinking, or for any more. Its marks should then not come.
  bool is_spent() const { return done_ > 0 || limit_ <= int(closing_.size()); }
  const std::vector<int32_t>& marks() const { return marks_; }  // those that are one token each

 private:
  const std::vector<int32_t> closing_;
  std::vector<int32_t> marks_;
  int limit_;        // of the thinking, with its marks
  size_t done_ = 0;  // tokens of closing_
};

}  // namespace qnn_llama

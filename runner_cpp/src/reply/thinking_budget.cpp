#include "reply/thinking_budget.h"

#include <algorithm>

namespace qnn_llama {
namespace {

constexpr int kShortAnswer = 128;  // tokens

// A quarter of the reply's room, and more of a small one.
int room_for_answer(int room) { return std::max(room / 4, std::min(room / 2, kShortAnswer)); }

}  // namespace

ThinkingBudget::ThinkingBudget(const Tokenizer& tokenizer, const std::string& close_mark,
                               int budget, int room)
    : closing_(tokenizer.encode("\n" + close_mark, ControlTokens::kRecognised)),
      limit_(room - room_for_answer(room)) {
  if (budget >= 0) limit_ = std::min(limit_, budget);
}

int32_t ThinkingBudget::replace(int32_t drawn, int written, bool ends_reply) {
  const bool closes = done_ > 0 || ends_reply || written + int(closing_.size()) >= limit_;
  return closes && done_ < closing_.size() ? closing_[done_++] : drawn;
}

}  // namespace qnn_llama

#include "reply/thinking_budget.h"

#include <algorithm>

namespace qnn_llama {
namespace {

constexpr int kShortAnswer = 128;  // tokens

// A quarter of the reply's room, and more of a small one.
int room_for_answer(int room) { return std::max(room / 4, std::min(room / 2, kShortAnswer)); }

}  // namespace

ThinkingBudget::ThinkingBudget(const Tokenizer& tokenizer, const ThinkingFormat& marks, int budget,
                               int room)
    : closing_(tokenizer.encode("\n" + marks.close, ControlTokens::kRecognised)),
      limit_(room - room_for_answer(room)) {
  if (budget >= 0) limit_ = std::min(limit_, budget);
  for (const std::string& mark : {marks.open, marks.close}) {
    for (const int32_t id : tokenizer.encode(mark, ControlTokens::kRecognised)) {
      if (tokenizer.bytes(id) == mark) marks_.push_back(id);
    }
  }
}

int32_t ThinkingBudget::replace(int32_t drawn, int written, bool ends_reply) {
  const bool closes = done_ > 0 || ends_reply || written + int(closing_.size()) >= limit_;
  return closes && done_ < closing_.size() ? closing_[done_++] : drawn;
}

}  // namespace qnn_llama

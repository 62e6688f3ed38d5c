#include "generate/logprobs.h"

#include <algorithm>
#include <cmath>

namespace qnn_llama {

Logprobs::Logprobs(int vocab_size, const LogitFormat& format)
    : scale_(format.scale), weights_(format.scale), row_(vocab_size) {
  top_.reserve(kMaxTop + 1);
}

void Logprobs::read(const uint16_t* logits, const TokenMask* mask, size_t top_count) {
  std::copy_n(logits, row_.size(), row_.begin());
  if (mask) mask->apply(row_.data(), row_.size());
  const uint16_t largest = *std::max_element(row_.begin(), row_.end());
  const int floor = mask ? 1 : 0;
  const auto above = [&](uint16_t value, TokenLogprob other) { return value > row_[other.id]; };
  double total = 0;
  top_.clear();
  for (size_t id = 0; id < row_.size(); ++id) {
    const uint16_t value = row_[id];
    if (value < floor) continue;
    total += weights_(largest - value);
    if (top_.size() == top_count && (top_.empty() || !above(value, top_.back()))) continue;
    top_.insert(std::upper_bound(top_.begin(), top_.end(), value, above), {int32_t(id), 0});
    if (top_.size() > top_count) top_.pop_back();
  }
  log_total_ = largest * scale_ + std::log(total);
  for (TokenLogprob& token : top_) token.logprob = of(token.id);
}

float Logprobs::of(int32_t id) const { return static_cast<float>(row_[id] * scale_ - log_total_); }

}  // namespace qnn_llama

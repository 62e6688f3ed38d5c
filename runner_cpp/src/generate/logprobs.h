// The log-probabilities of a row of quantized logits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/token_mask.h"
#include "file/manifest.h"
#include "generate/weights.h"

namespace qnn_llama {

struct TokenLogprob {
  int32_t id;
  float logprob;
};

// They are the model's own, before penalties and temperature, among the tokens that a mask allows.
// Allocates only when constructed.
class Logprobs {
 public:
  static constexpr int kMaxTop = 20;

  Logprobs(int vocab_size, const LogitFormat& format);

  // Copies the row, since the sampler writes its penalties into it. `mask` may be null.
  void read(const uint16_t* logits, const TokenMask* mask, size_t top_count);

  float of(int32_t id) const;
  // The likeliest tokens first; of equal ones, the lower id.
  const std::vector<TokenLogprob>& top() const { return top_; }

 private:
  const double scale_;
  const Weights weights_;
  std::vector<uint16_t> row_;
  std::vector<TokenLogprob> top_;
  double log_total_ = 0;  // of the exponentials of the row
};

}  // namespace qnn_llama

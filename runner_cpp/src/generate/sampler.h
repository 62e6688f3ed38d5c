// Draws a token from quantized logits, without turning the row into floats.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "model/manifest.h"
#include "qnn_llama.h"

namespace qnn_llama {

// Applies repetition penalty, temperature, top-k, top-p and min-p in the order of `transformers`.
// Of equal logits the lower id ranks first. Allocates only when constructed.
class Sampler {
 public:
  // Ids from `vocab_size` up are padding, and never drawn.
  Sampler(int vocab_size, const LogitFormat& format);

  // Throws Error if a setting is out of range.
  void configure(const qnn_llama_sampling& settings);

  // The token to follow `history`. The penalty is written into `logits`. The random number depends
  // on the seed and the position alone, so guessing or restoring a conversation changes no draw.
  int32_t sample(uint16_t* logits, const std::vector<int32_t>& history);

 private:
  // The distance below the largest logit, then the id: the likeliest candidate is the smallest.
  using Candidate = uint64_t;

  void penalize(uint16_t* logits, const std::vector<int32_t>& history);
  int top_k_floor();
  size_t gather(const uint16_t* logits, int top, int floor);
  size_t keep_top_p(size_t count);
  int32_t draw(size_t count, double uniform) const;
  double mass(size_t count) const;
  // The probability, relative to the likeliest token's.
  float weight(Candidate candidate) const {
    return coarse_[candidate >> 40] * fine_[candidate >> 32 & 0xFF];
  }

  const size_t vocab_size_;
  const LogitFormat format_;
  qnn_llama_sampling settings_{};
  std::array<float, 256> coarse_{}, fine_{};  // weights for a distance's high and low byte
  int reach_ = 0;                             // beyond this distance a weight is negligible
  std::vector<uint16_t> maxima_, ranked_maxima_;
  std::vector<Candidate> candidates_;
  std::vector<bool> penalized_;
};

}  // namespace qnn_llama

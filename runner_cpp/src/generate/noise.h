// The randomness of sampling. Adding independent Gumbel noise to the logits and taking the largest
// sum draws a token from their softmax. A small change in the logits then changes the token only if
// the two best sums are as close.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qnn_llama {

// The natural logarithm of a positive, normal number. It has the same bits on every CPU, which
// std::log does not promise.
double portable_log(double x);

// A standard Gumbel variable for each token id, which depends only on the seed, the position and
// the id.
class GumbelNoise {
 public:
  GumbelNoise(uint64_t seed, uint64_t position);

  double operator()(size_t id) const;
  // The largest noise among the kLogitBlock ids of a block, at the cost of one. Most blocks cannot
  // win even with that, so a draw skips them.
  double largest_in(size_t block) const;

 private:
  uint64_t bits(uint64_t index) const;

  uint64_t key_;
};

}  // namespace qnn_llama

#include "generate/noise.h"

#include <cmath>
#include <initializer_list>

#include "base/bytes.h"
#include "base/xxh64.h"
#include "generate/block_maxima.h"

namespace qnn_llama {
namespace {

// A standard exponential variable, from the upper 52 bits.
double exponential(uint64_t bits) { return -portable_log(((bits >> 12) + 0.5) * 0x1p-52); }

}  // namespace

// With x = m * 2^e and m near 1, log m = 2 atanh(z) for z = (m - 1) / (m + 1). That series needs
// only the operations that IEEE 754 rounds exactly, and the build forbids fusing them.
double portable_log(double x) {
  constexpr double kLog2 = 0.6931471805599453, kRootOfHalf = 0.7071067811865476;
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < kRootOfHalf) m *= 2, --exponent;
  const double z = (m - 1) / (m + 1);
  double series = 0;
  for (const double term : {1. / 15, 1. / 13, 1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1.}) {
    series = series * (z * z) + term;
  }
  return exponent * kLog2 + 2 * z * series;
}

GumbelNoise::GumbelNoise(uint64_t seed, uint64_t position)
    : key_(Xxh64().update(bytes_of(seed)).update(bytes_of(position)).digest()) {}

// Gumbel noise is -log of an exponential variable. The least of n such variables is one divided by
// n, and is equally likely to be any of them. Each other one exceeds it by a new exponential
// variable. So making a block's least variable first still gives independent variables.
double GumbelNoise::operator()(size_t id) const {
  const uint64_t of_block = bits(2 * (id / kLogitBlock));
  const bool is_least = of_block % kLogitBlock == id % kLogitBlock;
  const double excess = is_least ? 0 : exponential(bits(2 * id + 1));
  return -portable_log(exponential(of_block) / kLogitBlock + excess);
}

double GumbelNoise::largest_in(size_t block) const {
  return -portable_log(exponential(bits(2 * block)) / kLogitBlock);
}

// An output of SplitMix64. Blocks take the even ones, and ids the odd ones.
uint64_t GumbelNoise::bits(uint64_t index) const {
  uint64_t z = key_ + index * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

}  // namespace qnn_llama

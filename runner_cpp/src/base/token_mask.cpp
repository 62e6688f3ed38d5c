#include "base/token_mask.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace qnn_llama {
namespace {

// A vector of GCC and clang, which becomes SSE2 or NEON.
using Lanes = uint16_t __attribute__((vector_size(16)));

}  // namespace

void TokenMask::allow(const TokenMask& others) {
  std::transform(bits_.begin(), bits_.end(), others.bits_.begin(), bits_.begin(), std::bit_or<>());
}

bool TokenMask::empty() const {
  return std::all_of(bits_.begin(), bits_.end(), [](uint8_t bits) { return bits == 0; });
}

void TokenMask::apply(uint16_t* logits, size_t count) const {
  constexpr Lanes kBit = {1, 2, 4, 8, 16, 32, 64, 128};
  const uint8_t* bits = bits_.data();
  const size_t groups = std::min(count / 8, bits_.size());
  for (size_t group = 0; group < groups; ++group) {
    Lanes values;
    std::memcpy(&values, logits + group * 8, sizeof(values));
    // A comparison gives -1 in the lanes where it holds.
    values = (values - Lanes(values == 0)) & Lanes((kBit & uint16_t(bits[group])) == kBit);
    std::memcpy(logits + group * 8, &values, sizeof(values));
  }
  for (size_t id = groups * 8; id < count; ++id) {
    logits[id] = allows(id) ? std::max<uint16_t>(logits[id], 1) : 0;
  }
}

}  // namespace qnn_llama

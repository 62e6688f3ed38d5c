// Runs of one value, in elements of 8 or 16 bits: the attention mask, and empty cache slots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "model/manifest.h"

namespace qnn_llama {

// Returns the end of the run.
inline char* fill(char* out, size_t count, size_t element_bytes, uint16_t value) {
  if (element_bytes == 1) {
    std::memset(out, static_cast<uint8_t>(value), count);
  } else {
    std::fill_n(reinterpret_cast<uint16_t*>(out), count, value);
  }
  return out + count * element_bytes;
}

// [tokens, slots + tokens]: a row sees the first `past` slots, and the new tokens up to its own.
inline void write_mask(char* out, size_t element_bytes, const Step& step, int past,
                       MaskValues values) {
  for (int row = 0; row < step.tokens; ++row) {
    out = fill(out, past, element_bytes, values.visible);
    out = fill(out, step.slots - past, element_bytes, values.hidden);
    out = fill(out, row + 1, element_bytes, values.visible);
    out = fill(out, step.tokens - row - 1, element_bytes, values.hidden);
  }
}

}  // namespace qnn_llama

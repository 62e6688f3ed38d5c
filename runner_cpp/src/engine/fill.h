// Runs of one value, in elements of 8 or 16 bits: the attention mask, and empty cache slots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "file/manifest.h"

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

// A row of the mask, [tokens, slots + tokens]. It sees the first `past` slots, its own token, and
// what its `parent` sees, which is an earlier row or -1.
inline void write_mask_row(char* mask, size_t element_bytes, const Step& step, int past,
                           MaskValues values, int row, int parent) {
  const size_t row_bytes = (step.slots + step.tokens) * element_bytes;
  char* out = mask + row * row_bytes;
  if (parent >= 0) {
    std::memcpy(out, mask + parent * row_bytes, row_bytes);
  } else {
    char* rest = fill(out, past, element_bytes, values.visible);
    fill(rest, step.slots + step.tokens - past, element_bytes, values.hidden);
  }
  fill(out + (step.slots + row) * element_bytes, 1, element_bytes, values.visible);
}

}  // namespace qnn_llama

// The one pass over all logits that a token needs, in vector instructions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qnn_llama {

constexpr size_t kLogitBlock = 128;

constexpr size_t block_count(size_t values) { return (values + kLogitBlock - 1) / kLogitBlock; }

// Writes the largest of each kLogitBlock values; the last block may be short.
void block_maxima(const uint16_t* values, size_t count, uint16_t* maxima);

// "SSE2", "NEON" or "scalar".
const char* vector_instructions();

}  // namespace qnn_llama

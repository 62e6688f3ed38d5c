#include "generate/block_maxima.h"

#include <algorithm>

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace qnn_llama {
namespace {

#if defined(__aarch64__)

constexpr char kInstructions[] = "NEON";

uint16_t full_block(const uint16_t* values) {
  uint16x8_t even = vld1q_u16(values), odd = vld1q_u16(values + 8);
  for (size_t i = 16; i < kLogitBlock; i += 16) {
    even = vmaxq_u16(even, vld1q_u16(values + i));
    odd = vmaxq_u16(odd, vld1q_u16(values + i + 8));
  }
  return vmaxvq_u16(vmaxq_u16(even, odd));
}

#elif defined(__SSE2__)

// Every x86-64 has SSE2, and the pass is bound by memory: wider vectors would gain little.
constexpr char kInstructions[] = "SSE2";

uint16_t full_block(const uint16_t* values) {
  // SSE2's maximum is signed; flipping the top bit gives the unsigned order.
  const __m128i top = _mm_set1_epi16(INT16_MIN);
  const auto at = [&](size_t i) {
    return _mm_xor_si128(_mm_loadu_si128(reinterpret_cast<const __m128i*>(values + i)), top);
  };
  __m128i even = at(0), odd = at(8);
  for (size_t i = 16; i < kLogitBlock; i += 16) {
    even = _mm_max_epi16(even, at(i));
    odd = _mm_max_epi16(odd, at(i + 8));
  }
  __m128i best = _mm_max_epi16(even, odd);
  best = _mm_max_epi16(best, _mm_srli_si128(best, 8));
  best = _mm_max_epi16(best, _mm_srli_si128(best, 4));
  best = _mm_max_epi16(best, _mm_srli_si128(best, 2));
  return static_cast<uint16_t>(_mm_cvtsi128_si32(best) ^ 0x8000);
}

#else

constexpr char kInstructions[] = "scalar";

uint16_t full_block(const uint16_t* values) {
  return *std::max_element(values, values + kLogitBlock);
}

#endif

}  // namespace

void block_maxima(const uint16_t* values, size_t count, uint16_t* maxima) {
  for (; count >= kLogitBlock; count -= kLogitBlock, values += kLogitBlock) {
    *maxima++ = full_block(values);
  }
  if (count > 0) *maxima = *std::max_element(values, values + count);
}

const char* vector_instructions() { return kInstructions; }

}  // namespace qnn_llama

// IEEE 754's 16-bit floats. For ARM, clang makes vector code of loops over these.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/bytes.h"

namespace qnn_llama {

constexpr uint16_t kHalfOne = 0x3C00;

template <typename To, typename From>
To same_bits(From value) {
  return load<To>(reinterpret_cast<const char*>(&value));
}

#if defined(__aarch64__)

inline float from_half(uint16_t bits) {
  __fp16 half;
  std::memcpy(&half, &bits, sizeof half);
  return half;
}

// To the nearest, and no further than the largest finite one.
inline uint16_t to_half(float value) {
  const __fp16 half = std::min(std::max(value, -65504.f), 65504.f);
  return load<uint16_t>(reinterpret_cast<const char*>(&half));
}

#else

// A half is a float with an exponent that is 112 less.
inline float from_half(uint16_t bits) {
  const uint32_t size = bits & 0x7FFF;
  const float normal = same_bits<float>((size << 13) + (112u << 23));
  const float value = size < 0x400 ? static_cast<int>(size) * 0x1p-24f : normal;
  return same_bits<float>(same_bits<uint32_t>(value) | uint32_t(bits & 0x8000) << 16);
}

inline uint16_t to_half(float value) {
  const uint32_t bits = same_bits<uint32_t>(value), size = std::min(bits & 0x7FFFFFFF, 0x477FE000u);
  // The addition to a half rounds to the step of the smallest ones.
  const uint32_t small = same_bits<uint32_t>(same_bits<float>(size) + 0.5f) - 0x3F000000;
  const uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  return static_cast<uint16_t>((size < (113u << 23) ? small : normal) | (bits >> 16 & 0x8000));
}

#endif

}  // namespace qnn_llama

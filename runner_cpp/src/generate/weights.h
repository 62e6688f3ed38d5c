// The exponential of a quantized logit, from two small tables.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace qnn_llama {

class Weights {
 public:
  static constexpr uint32_t kNever = 1 << 16;  // a distance with this bit weighs nothing

  Weights() = default;
  // One quantization step is worth `nats`.
  explicit Weights(double nats) {
    for (int i = 0; i < 256; ++i) {
      coarse_[i] = static_cast<float>(std::exp(-nats * i * 256));
      fine_[i] = static_cast<float>(std::exp(-nats * i));
    }
  }

  // The probability of a token `distance` steps below the likeliest, relative to that one's.
  float operator()(uint32_t distance) const {
    return coarse_[distance >> 8] * fine_[distance & 0xFF];
  }

 private:
  std::array<float, 512> coarse_{};  // for a distance's high bits
  std::array<float, 256> fine_{};    // and its low byte
};

}  // namespace qnn_llama

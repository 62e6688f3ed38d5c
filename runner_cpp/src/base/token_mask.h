// The set of tokens that may be drawn next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace qnn_llama {

class TokenMask {
 public:
  // Of the ids below `size`, of which none is allowed yet.
  explicit TokenMask(size_t size = 0) : bits_((size + 7) / 8) {}

  bool allows(size_t id) const { return id / 8 < bits_.size() && bits_[id / 8] >> id % 8 & 1; }
  void allow(size_t id) { bits_[id / 8] |= 1 << id % 8; }
  void allow(const TokenMask& others);  // of the same size
  void forbid(size_t id) { bits_[id / 8] &= ~(1 << id % 8); }
  bool empty() const;

  // Sets the quantized logits of forbidden tokens to 0, and raises the others to at least 1. So a
  // floor of 1 tells them apart, even where an allowed logit has saturated.
  void apply(uint16_t* logits, size_t count) const;

 private:
  std::vector<uint8_t> bits_;
};

}  // namespace qnn_llama

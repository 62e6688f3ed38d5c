// A hash index over rows that live elsewhere, such as in a mapped file: four bytes a slot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace qnn_llama {

class HashIndex {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  // At most `rows` may be inserted.
  explicit HashIndex(size_t rows = 0) {
    while ((size_t{1} << bits_) < 2 * rows) ++bits_;
    slots_.assign(size_t{1} << bits_, kNone);
  }

  // Keeps the older row where `matches(row)` finds one.
  template <typename Matches>
  void insert(uint64_t key, uint32_t row, Matches matches) {
    uint32_t& slot = slots_[locate(key, matches)];
    if (slot == kNone) slot = row;
  }

  // The row with this key that `matches`, or kNone.
  template <typename Matches>
  uint32_t find(uint64_t key, Matches matches) const {
    return slots_[locate(key, matches)];
  }

 private:
  template <typename Matches>
  size_t locate(uint64_t key, Matches matches) const {
    size_t slot = key * 0x9E3779B97F4A7C15 >> (64 - bits_);  // Fibonacci hashing
    while (slots_[slot] != kNone && !matches(slots_[slot])) slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  int bits_ = 1;
  std::vector<uint32_t> slots_;
};

}  // namespace qnn_llama

// The newest token and guesses at what follows it, to be verified in one step. A row attends only
// to its ancestors, as in SpecInfer (Miao et al., arXiv 2305.09781).
#pragma once

#include <array>
#include <cstdint>

namespace qnn_llama {

// Steps of up to this many tokens can verify guesses.
constexpr int kMaxTreeSize = 32;

// Row 0 is the root, and a parent comes before its children.
struct Tree {
  explicit Tree(int32_t root) { ids[0] = root; }

  int add(int parent, int32_t id) {
    ids[size] = id;
    parents[size] = parent;
    depths[size] = depths[parent] + 1;
    return size++;
  }

  // The row that guessed `id` after `parent`, or 0 if none did.
  int child(int parent, int32_t id) const {
    for (int row = parent + 1; row < size; ++row) {
      if (parents[row] == parent && ids[row] == id) return row;
    }
    return 0;
  }

  int size = 1;
  std::array<int32_t, kMaxTreeSize> ids{};
  std::array<int, kMaxTreeSize> parents{-1}, depths{};
};

}  // namespace qnn_llama

// Tables of the tokens that the model finds likeliest after the last few tokens of a text.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace qnn_llama {

// The likeliest next tokens, as a sum over rows of logits. Unused places have no weight.
struct Followers {
  static constexpr size_t kSize = 8;

  // Adds `weight` times the other's, and keeps the heaviest.
  void add(const Followers& other, float weight);

  float rows = 0;  // the weight of the rows in the sum
  std::array<int32_t, kSize> ids{};
  std::array<float, kSize> weights{};
};

// The key of an n-gram: start from 0, and take in its tokens from the last to the first. A clash
// costs no more than a wrong guess. docs/format.md defines it for the stored table.
constexpr uint32_t longer_key(uint32_t key, uint32_t id) {
  const uint32_t mixed = (key + id + 1) * 0x9E3779B1;
  return mixed ^ mixed >> 15;
}

// The section `guesses`, made at export. An empty one has no n-grams.
class StoredNgrams {
 public:
  explicit StoredNgrams(std::string_view section) : section_(section) {}
  Followers find(uint32_t key) const;

 private:
  std::string_view section_;
};

// What a conversation has taught. Its size is fixed: a new n-gram takes the place of an old one.
class LearntNgrams {
 public:
  LearntNgrams() : places_(size_t{1} << kBits) {}
  Followers find(uint32_t key) const;
  void add(uint32_t key, const Followers& row, float weight);
  void clear();

 private:
  static constexpr int kBits = 16;
  struct Place {
    uint32_t key = 0;
    Followers followers;
  };
  std::vector<Place> places_;
};

}  // namespace qnn_llama

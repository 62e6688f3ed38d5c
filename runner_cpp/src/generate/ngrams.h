// Tables of the tokens that the model finds likeliest after the last few tokens of a text.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace qnn_llama {

// The likeliest next tokens. Their weights add up to 1 at most, and to less where little is known.
struct Followers {
  static constexpr size_t kSize = 8;

  // The weight of `id`. A new id takes the place of the lightest, if it is heavier.
  void add(uint32_t id, float weight);

  std::array<uint32_t, kSize> ids{};
  std::array<float, kSize> weights{};
};

// An entry of both tables. llm/artifact/README.md defines it, with its key.
struct Ngram {
  uint32_t key = 0;
  Followers followers;
};

// The key of an n-gram: start from 0, and take in its tokens from the last to the first. A clash
// costs no more than a wrong guess.
constexpr uint32_t longer_key(uint32_t key, uint32_t id) {
  const uint32_t mixed = (key + id + 1) * 0x9E3779B1;
  return mixed ^ mixed >> 15;
}

// Looks in the section `guesses`, which may be empty. Its ids and weights are not checked.
Followers find_stored(std::string_view section, uint32_t key);

// What a conversation has taught. Its size is fixed: a new n-gram takes the place of an old one.
class LearntNgrams {
 public:
  LearntNgrams() : places_(size_t{1} << kBits) {}
  Followers find(uint32_t key) const;
  // Moves an entry by `rate` of the way to `row`.
  void add(uint32_t key, const Followers& row, float rate);
  void clear();

 private:
  static constexpr int kBits = 15;
  std::vector<Ngram> places_;
};

}  // namespace qnn_llama

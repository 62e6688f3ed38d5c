#include "generate/ngrams.h"

#include <algorithm>

#include "base/bytes.h"

namespace qnn_llama {

void Followers::add(const Followers& other, float weight) {
  rows += weight * other.rows;
  std::array<float, kSize> fresh{};  // the weights of the other's ids that are not here yet
  for (size_t i = 0; i < kSize; ++i) {
    const size_t at = std::find(ids.begin(), ids.end(), other.ids[i]) - ids.begin();
    (at < kSize ? weights[at] : fresh[i]) += weight * other.weights[i];
  }
  for (size_t i = 0; i < kSize; ++i) {
    const size_t lightest = std::min_element(weights.begin(), weights.end()) - weights.begin();
    if (fresh[i] > weights[lightest]) ids[lightest] = other.ids[i], weights[lightest] = fresh[i];
  }
}

Followers StoredNgrams::find(uint32_t key) const {
  constexpr size_t kWords = 2 + Followers::kSize;  // the key, the rows, and the followers
  const auto word = [&](size_t entry, size_t index) {
    return &section_[(entry * kWords + index) * sizeof(uint32_t)];
  };
  size_t low = 0, high = section_.size() / (kWords * sizeof(uint32_t));
  Followers found;
  while (low < high) {
    const size_t entry = (low + high) / 2;
    const uint32_t own = load<uint32_t>(word(entry, 0));
    if (own != key) {
      own < key ? low = entry + 1 : high = entry;
      continue;
    }
    found.rows = load<uint32_t>(word(entry, 1));
    for (size_t i = 0; i < Followers::kSize; ++i) {
      const uint32_t packed = load<uint32_t>(word(entry, 2 + i));
      found.ids[i] = packed >> 8;
      found.weights[i] = found.rows * (packed & 0xFF) * (packed & 0xFF) / (255.f * 255.f);
    }
    break;
  }
  return found;
}

Followers LearntNgrams::find(uint32_t key) const {
  const Place& place = places_[key >> (32 - kBits)];
  return place.key == key ? place.followers : Followers{};
}

void LearntNgrams::add(uint32_t key, const Followers& row, float weight) {
  Place& place = places_[key >> (32 - kBits)];
  if (place.key != key) place = {key, {}};
  place.followers.add(row, weight);
}

void LearntNgrams::clear() { std::fill(places_.begin(), places_.end(), Place{}); }

}  // namespace qnn_llama

#include "generate/ngrams.h"

#include <algorithm>

#include "base/bytes.h"

namespace qnn_llama {

void Followers::add(uint32_t id, float weight) {
  if (const auto found = std::find(ids.begin(), ids.end(), id); found != ids.end()) {
    weights[found - ids.begin()] += weight;
  } else if (const auto least = std::min_element(weights.begin(), weights.end()); weight > *least) {
    ids[least - weights.begin()] = id;
    *least = weight;
  }
}

Followers find_stored(std::string_view section, uint32_t key) {
  static_assert(sizeof(Ngram) == 68);
  for (size_t low = 0, high = section.size() / sizeof(Ngram); low < high;) {
    const size_t middle = (low + high) / 2;
    const char* entry = &section[middle * sizeof(Ngram)];
    const auto found = load<uint32_t>(entry);
    if (found == key) return load<Ngram>(entry).followers;
    found < key ? low = middle + 1 : high = middle;
  }
  return {};
}

Followers LearntNgrams::find(uint32_t key) const {
  const Ngram& place = places_[key >> (32 - kBits)];
  return place.key == key ? place.followers : Followers{};
}

void LearntNgrams::add(uint32_t key, const Followers& row, float rate) {
  Ngram& place = places_[key >> (32 - kBits)];
  if (place.key != key) place = {key, {}};
  for (float& weight : place.followers.weights) weight *= 1 - rate;
  for (size_t i = 0; i < Followers::kSize; ++i) {
    place.followers.add(row.ids[i], rate * row.weights[i]);
  }
}

void LearntNgrams::clear() { std::fill(places_.begin(), places_.end(), Ngram{}); }

}  // namespace qnn_llama

#include "engine/rescorer.h"

#include <algorithm>
#include <cmath>

#include "base/bytes.h"
#include "engine/dot.h"

// The loops over a whole row have no branches, so that the compiler vectorizes them.
namespace qnn_llama {
namespace {

constexpr size_t kGroupsPerCandidate = 4, kBlock = 32, kRowsAhead = 2;

// Finds it bit by bit.
uint16_t kth_largest(const uint16_t* values, size_t count, size_t k) {
  uint16_t found = 0;
  for (int bit = 15; bit >= 0; --bit) {
    const uint16_t tried = found | 1 << bit;
    uint32_t reaching = 0;
    for (size_t i = 0; i < count; ++i) reaching += values[i] >= tried;
    if (reaching >= k) found = tried;
  }
  return found;
}

bool any_reaches(const uint16_t* values, size_t count, uint16_t floor) {
  uint16_t any = 0;
  for (size_t i = 0; i < count; ++i) any |= values[i] >= floor;
  return any;
}

void add_saturating(uint16_t* values, size_t count, int shift) {
  const uint16_t lowest = std::max(-shift, 0), highest = 65535 - std::max(shift, 0);
  for (size_t i = 0; i < count; ++i) {
    values[i] = std::min(std::max(values[i], lowest), highest) + shift;
  }
}

}  // namespace

Rescorer::Rescorer(const Manifest& manifest)
    : table_(*manifest.rescoring),
      format_(manifest.logits),
      pool_(std::max<size_t>(manifest.vocab_size, table_.candidates)),
      maxima_(std::min(pool_, kGroupsPerCandidate * table_.candidates)),
      ids_(pool_),
      values_(pool_),
      query_(table_.width) {}

void Rescorer::rescore(uint16_t* logits, const uint16_t* query, const TokenMask* mask) {
  const size_t width = table_.width;
  std::transform(query, query + width, query_.begin(), [](int value) { return value - 32768; });
  if (mask) mask->apply(logits, pool_);
  const size_t count = choose(logits, mask ? 1 : 0);
  int64_t gain = 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t later = ids_[std::min(i + kRowsAhead, count - 1)];
    values_[i] = exact(ids_[i], later);
    gain += values_[i] - logits[ids_[i]];
  }
  // The estimates lack a term that is the same for all tokens, so the others move as the candidates
  // did on average. That leaves none of them above the candidates' mean.
  add_saturating(logits, format_.count, static_cast<int>(std::floor(double(gain) / count)));
  for (size_t i = 0; i < count; ++i) logits[ids_[i]] = values_[i];
}

// Puts the ids of the k largest estimates into ids_; of equal ones, the lower ids. Returns their
// number, which is less than k if too few reach `lowest`.
//
// The ids are dealt into groups in turn, since likely tokens have neighbouring ids. k groups reach
// the k-th largest of the groups' maxima, so the top k all reach it too, and few others do.
size_t Rescorer::choose(const uint16_t* estimates, uint16_t lowest) {
  const size_t groups = maxima_.size();
  uint16_t* maxima = maxima_.data();
  std::copy_n(estimates, groups, maxima);
  for (size_t start = groups; start < pool_; start += groups) {
    const size_t count = std::min(groups, pool_ - start);
    for (size_t i = 0; i < count; ++i) maxima[i] = std::max(maxima[i], estimates[start + i]);
  }
  const uint16_t floor = std::max(kth_largest(maxima, groups, table_.candidates), lowest);

  size_t found = 0;
  for (size_t start = 0; start < pool_; start += kBlock) {
    const size_t end = std::min(start + kBlock, pool_);
    if (end - start == kBlock && !any_reaches(estimates + start, kBlock, floor)) continue;
    for (size_t id = start; id < end; ++id) {
      ids_[found] = id;
      found += estimates[id] >= floor;
    }
  }
  for (size_t i = 0; i < found; ++i) values_[i] = estimates[ids_[i]];

  const size_t k = std::min(table_.candidates, found);
  const uint16_t least = kth_largest(values_.data(), found, k);
  const auto above = [least](uint16_t value) { return value > least; };
  ptrdiff_t ties = k - std::count_if(values_.begin(), values_.begin() + found, above);
  for (size_t i = 0, kept = 0; kept < k; ++i) {
    if (above(values_[i]) || (values_[i] == least && ties-- > 0)) ids_[kept++] = ids_[i];
  }
  return k;
}

// The rows lie far apart, so the CPU must be told that it will need that of `later`.
uint16_t Rescorer::exact(size_t id, size_t later) const {
  __builtin_prefetch(&table_.scales[later * sizeof(float)]);
  __builtin_prefetch(&table_.offsets[later * sizeof(int32_t)]);
  const auto* rows = reinterpret_cast<const int8_t*>(table_.rows.data());
  const size_t width = table_.width;
  const double sum =
      static_cast<double>(dot(rows + id * width, query_.data(), width, rows + later * width));
  const double steps = sum * load<float>(&table_.scales[id * sizeof(float)]) * table_.factor;
  const double offset = load<int32_t>(&table_.offsets[id * sizeof(int32_t)]);
  const double value = std::nearbyint(steps) + offset + format_.zero_point;
  return static_cast<uint16_t>(std::min(65535.0, std::max(0.0, value)));  // NaN gives 0
}

}  // namespace qnn_llama

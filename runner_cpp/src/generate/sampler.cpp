#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/xxh64.h"
#include "generate/block_maxima.h"

namespace qnn_llama {
namespace {

// Tokens this much lighter than the best have under 1e-7 of the mass, even a million of them.
constexpr double kNegligible = 1e-13;

void require(bool valid, const char* name, double value, const char* range) {
  if (valid) return;
  throw Error(Code::kInvalidArgument, cat(name, " is ", value), cat("choose a value ", range));
}

double uniform(uint64_t seed, uint64_t position) {
  return (Xxh64().update(bytes_of(seed)).update(bytes_of(position)).digest() >> 11) * 0x1p-53;
}

}  // namespace

Sampler::Sampler(int vocab_size, const LogitFormat& format)
    : vocab_size_(vocab_size),
      format_(format),
      maxima_(block_count(vocab_size)),
      ranked_maxima_(maxima_.size()),
      masses_(maxima_.size()),
      candidates_(vocab_size),
      uses_(vocab_size) {}

void Sampler::configure(const qnn_llama_sampling& s, Penalties penalties, size_t prompt_size) {
  require(s.temperature >= 0 && std::isfinite(s.temperature), "temperature", s.temperature,
          "of 0 (greedy) or more");
  require(s.top_k >= 0, "top-k", s.top_k, "of 0 (off) or more");
  require(s.top_p >= 0 && s.top_p <= 1, "top-p", s.top_p, "from 0 to 1 (off)");
  require(s.min_p >= 0 && s.min_p <= 1, "min-p", s.min_p, "from 0 (off) to 1");
  require(s.repetition_penalty > 0 && std::isfinite(s.repetition_penalty), "the repetition penalty",
          s.repetition_penalty, "above 0; 1 is off");
  require(std::abs(penalties.presence) <= 2, "the presence penalty", penalties.presence,
          "from -2 to 2; 0 is off");
  require(std::abs(penalties.frequency) <= 2, "the frequency penalty", penalties.frequency,
          "from -2 to 2; 0 is off");
  settings_ = s;
  penalties_ = penalties;
  prompt_size_ = prompt_size;
  if (s.temperature == 0) return;
  nats_ = double(format_.scale) / s.temperature;
  weights_ = Weights(nats_);
}

int32_t Sampler::sample(uint16_t* logits, const std::vector<int32_t>& history,
                        const TokenMask* mask) {
  if (settings_.repetition_penalty != 1 || penalties_.presence != 0 || penalties_.frequency != 0) {
    penalize(logits, history);
  }
  if (mask) mask->apply(logits, vocab_size_);
  block_maxima(logits, vocab_size_, maxima_.data());
  const auto top = std::max_element(maxima_.begin(), maxima_.end());
  if (settings_.temperature == 0) {
    size_t id = (top - maxima_.begin()) * kLogitBlock;
    while (logits[id] != *top) ++id;
    return static_cast<int32_t>(id);
  }

  const double chance = uniform(settings_.seed, history.size());
  Row row{logits, *top, std::max({*top - reach(kNegligible), top_k_floor(), mask ? 1 : 0})};
  const size_t k = settings_.top_k;
  if (k == 0 && settings_.top_p == 1 && settings_.min_p == 0) return draw_from_all(row, chance);

  // Without top-k nearly every token is in reach, so only those that can be kept are gathered.
  const bool nucleus = settings_.top_p < 1;
  const double total = k == 0 && nucleus ? weigh(row) : 0;
  if (k == 0) {
    // All tokens lighter than this together weigh less than what top-p drops.
    const double light = total * (1 - settings_.top_p) / vocab_size_;
    row.floor = std::max(row.floor, row.top - reach(std::clamp<double>(light, settings_.min_p, 1)));
  }
  size_t count = gather(row, 0, maxima_.size());
  const auto first = candidates_.begin();
  if (k > 0 && k < count) {
    std::partial_sort(first, first + k, first + count);
    count = k;
  }
  if (nucleus) count = keep_top_p(count, k == 0 ? total : mass(count));
  if (settings_.min_p > 0) {
    const auto rare = [&](Candidate candidate) { return weight(candidate) < settings_.min_p; };
    count = std::remove_if(first, first + count, rare) - first;
  }
  return draw(count, chance);
}

void Sampler::penalize(uint16_t* logits, const std::vector<int32_t>& history) {
  for (size_t i = 0; i < history.size(); ++i) {
    const size_t id = history[i];
    if (id < vocab_size_) uses_[id] = std::max(uses_[id], 1u) + (i >= prompt_size_);
  }
  const double penalty = settings_.repetition_penalty;
  for (const size_t id : history) {
    if (id >= vocab_size_ || uses_[id] == 0) continue;
    const uint32_t in_reply = std::exchange(uses_[id], 0) - 1;
    const double logit = logits[id] - format_.zero_point;
    double value = (logit > 0 ? logit / penalty : logit * penalty) + format_.zero_point;
    if (in_reply) value -= (penalties_.presence + in_reply * penalties_.frequency) / format_.scale;
    logits[id] = static_cast<uint16_t>(std::clamp(value, 0.0, 65535.0) + 0.5);
  }
}

// k blocks hold a value at or above the k-th largest of the maxima, so the top k are all there.
int Sampler::top_k_floor() {
  const size_t k = settings_.top_k;
  if (k == 0 || k > maxima_.size()) return 0;
  std::partial_sort_copy(maxima_.begin(), maxima_.end(), ranked_maxima_.begin(),
                         ranked_maxima_.begin() + k, std::greater<>());
  return ranked_maxima_[k - 1];
}

// Writes each block's mass, and returns their sum.
double Sampler::weigh(const Row& row) {
  double total = 0;
  for (size_t block = 0; block < maxima_.size(); ++block) {
    masses_[block] = 0;
    if (maxima_[block] < row.floor) continue;
    const size_t end = std::min((block + 1) * kLogitBlock, vocab_size_);
    float sums[4] = {};  // a single sum would wait for each addition
    const auto weight = [&](size_t id) {
      const int logit = row.logits[id];
      return weights_((row.top - logit) | (logit < row.floor) * Weights::kNever);
    };
    size_t id = block * kLogitBlock;
    for (; id + 4 <= end; id += 4) {
      for (size_t i = 0; i < 4; ++i) sums[i] += weight(id + i);
    }
    for (; id < end; ++id) sums[0] += weight(id);
    total += masses_[block] = sums[0] + sums[1] + sums[2] + sums[3];
  }
  return total;
}

// The distance beyond which a token weighs less than `weight`.
int Sampler::reach(double weight) const {
  return static_cast<int>(std::min(1 - std::log(weight) / nats_, 65535.0));
}

size_t Sampler::gather(const Row& row, size_t first_block, size_t end_block) {
  Candidate* out = candidates_.data();
  for (size_t block = first_block; block < end_block; ++block) {
    if (maxima_[block] < row.floor) continue;
    const size_t end = std::min((block + 1) * kLogitBlock, vocab_size_);
    for (size_t id = block * kLogitBlock; id < end; ++id) {
      *out = Candidate(row.top - row.logits[id]) << 32 | id;
      out += row.logits[id] >= row.floor;  // no branch to mispredict
    }
  }
  return out - candidates_.data();
}

// Keeps the fewest likeliest candidates that have top_p of the `total` mass.
size_t Sampler::keep_top_p(size_t count, double total) {
  const double wanted = total * settings_.top_p;
  // Those lighter than this weigh less than the rest to be dropped, so they need no sorting.
  const double light = std::min((mass(count) - wanted) / count, 1.0);
  const auto first = candidates_.begin();
  const auto last = std::remove_if(first, first + count,
                                   [&](Candidate candidate) { return weight(candidate) < light; });
  std::sort(first, last);
  auto next = first;
  double kept = 0;
  do {
    kept += weight(*next++);
  } while (next != last && kept < wanted);
  return next - first;
}

// Draws a block by its mass, and then a token within it.
int32_t Sampler::draw_from_all(const Row& row, double uniform) {
  double left = uniform * weigh(row), within = 0;
  size_t drawn = 0;
  for (size_t block = 0; block < masses_.size() && left >= 0; ++block) {
    if (masses_[block] == 0) continue;
    drawn = block, within = left / masses_[block];
    left -= masses_[block];
  }
  return draw(gather(row, drawn, drawn + 1), within);
}

int32_t Sampler::draw(size_t count, double uniform) const {
  double left = uniform * mass(count);
  size_t index = 0;
  while (index + 1 < count && (left -= weight(candidates_[index])) >= 0) ++index;
  return static_cast<int32_t>(candidates_[index] & UINT32_MAX);
}

double Sampler::mass(size_t count) const {
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += weight(candidates_[i]);
  return total;
}

}  // namespace qnn_llama

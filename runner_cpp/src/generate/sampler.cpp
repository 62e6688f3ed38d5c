#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "base/error.h"
#include "generate/block_maxima.h"

namespace qnn_llama {
namespace {

// Tokens this much lighter than the best have under 1e-7 of the mass, even a million of them.
constexpr double kNegligible = 1e-13;

void require(bool valid, const char* name, double value, const char* range) {
  if (valid) return;
  throw Error(Code::kInvalidArgument, cat(name, " is ", value), cat("choose a value ", range));
}

}  // namespace

Sampler::Sampler(int vocab_size, const LogitFormat& format)
    : vocab_size_(vocab_size),
      format_(format),
      maxima_(block_count(vocab_size)),
      ranked_maxima_(maxima_.size()),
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
  penalties_ = std::move(penalties);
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
  add_biases(logits, mask);
  if (mask) mask->apply(logits, vocab_size_);
  const int32_t best_id = likeliest(logits);
  if (settings_.temperature == 0) return best_id;

  const int top = logits[best_id];
  const Row row{logits, top, std::max({top - reach(kNegligible), top_k_floor(), mask ? 1 : 0})};
  return draw(row, best_id, last_kept(row), GumbelNoise(settings_.seed, history.size()));
}

// Also fills maxima_.
int32_t Sampler::likeliest(const uint16_t* logits) {
  block_maxima(logits, vocab_size_, maxima_.data());
  const auto top = std::max_element(maxima_.begin(), maxima_.end());
  size_t id = (top - maxima_.begin()) * kLogitBlock;
  while (logits[id] != *top) ++id;
  return static_cast<int32_t>(id);
}

// Top-k, top-p and min-p each keep the likeliest candidates, so the last of them describes the set.
Sampler::Candidate Sampler::last_kept(Row row) {
  int farthest = row.top - row.floor;
  if (settings_.min_p > 0) farthest = std::min(farthest, reach(settings_.min_p));
  const Candidate by_min_p = Candidate(farthest) << 32 | UINT32_MAX;
  const size_t k = settings_.top_k;
  const bool nucleus = settings_.top_p < 1;
  if (k == 0 && !nucleus) return by_min_p;

  // Without top-k nearly every token is in reach, so only those that can be kept are gathered.
  const double total = k == 0 ? weigh(row) : 0;
  if (k == 0) {
    // All tokens lighter than this together weigh less than what top-p drops.
    const double light = std::min(total * (1 - settings_.top_p) / vocab_size_, 1.0);
    row.floor = row.top - std::min(farthest, reach(light) + 1);
  }
  size_t count = gather(row);
  const auto first = candidates_.begin();
  if (k > 0 && k < count) {
    std::partial_sort(first, first + k, first + count);
    count = k;
  }
  if (nucleus) count = keep_top_p(count, k == 0 ? total : mass(count));
  return std::min(*std::max_element(first, first + count), by_min_p);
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

// A bias may lift a token past the top of the logits' range. Then the whole row moves down, which
// changes no probability.
void Sampler::add_biases(uint16_t* logits, const TokenMask* mask) const {
  const auto steps = [this](const TokenBias& bias) {
    return std::round(bias.nats / format_.scale);
  };
  double excess = 0;
  for (const TokenBias& bias : penalties_.biases) {
    if (mask && !mask->allows(bias.id)) continue;
    excess = std::max(excess, logits[bias.id] + steps(bias) - 65535);
  }
  const auto move = [&](size_t id, double by) {
    logits[id] = static_cast<uint16_t>(std::clamp(logits[id] + by - excess, 0.0, 65535.0));
  };
  size_t next = 0;  // the first id that has not been moved
  for (const TokenBias& bias : penalties_.biases) {
    for (; excess > 0 && next < size_t(bias.id); ++next) move(next, 0);
    move(bias.id, steps(bias));
    next = bias.id + 1;
  }
  for (; excess > 0 && next < vocab_size_; ++next) move(next, 0);
}

// k blocks hold a value at or above the k-th largest of the maxima, so the top k are all there.
int Sampler::top_k_floor() {
  const size_t k = settings_.top_k;
  if (k == 0 || k > maxima_.size()) return 0;
  std::partial_sort_copy(maxima_.begin(), maxima_.end(), ranked_maxima_.begin(),
                         ranked_maxima_.begin() + k, std::greater<>());
  return ranked_maxima_[k - 1];
}

// The mass of all tokens that take part.
double Sampler::weigh(const Row& row) const {
  double total = 0;
  for (size_t block = 0; block < maxima_.size(); ++block) {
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
    total += sums[0] + sums[1] + sums[2] + sums[3];
  }
  return total;
}

// The largest distance at which a token weighs at least `weight`.
int Sampler::reach(double weight) const {
  return static_cast<int>(std::min(-portable_log(weight) / nats_, 65535.0));
}

size_t Sampler::gather(const Row& row) {
  Candidate* out = candidates_.data();
  for (size_t block = 0; block < maxima_.size(); ++block) {
    if (maxima_[block] < row.floor) continue;
    const size_t end = std::min((block + 1) * kLogitBlock, vocab_size_);
    for (size_t id = block * kLogitBlock; id < end; ++id) {
      *out = row.candidate(id);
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

// Of the candidates up to `last`, returns the one with the largest sum of logit and noise. It
// starts from the likeliest, `best_id`, and skips what could not beat the best so far even with the
// largest noise of its block.
int32_t Sampler::draw(const Row& row, size_t best_id, Candidate last,
                      const GumbelNoise& noise) const {
  const int floor = row.top - static_cast<int>(last >> 32);
  const auto handicap = [&](int logit) { return (row.top - logit) * nats_; };
  double best = noise(best_id);
  for (size_t block = 0; block < maxima_.size(); ++block) {
    if (maxima_[block] < floor) continue;
    const double largest = noise.largest_in(block);
    if (largest - handicap(maxima_[block]) <= best) continue;
    const size_t end = std::min((block + 1) * kLogitBlock, vocab_size_);
    for (size_t id = block * kLogitBlock; id < end; ++id) {
      const double behind = handicap(row.logits[id]);
      if (largest - behind <= best || row.candidate(id) > last) continue;
      if (const double sum = noise(id) - behind; sum > best) best = sum, best_id = id;
    }
  }
  return static_cast<int32_t>(best_id);
}

double Sampler::mass(size_t count) const {
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += weight(candidates_[i]);
  return total;
}

}  // namespace qnn_llama

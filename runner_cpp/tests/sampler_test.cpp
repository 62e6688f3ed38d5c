#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "base/bytes.h"
#include "base/xxh64.h"
#include "check.h"
#include "generate/block_maxima.h"

using namespace qnn_llama;

namespace {

using Logits = std::vector<uint16_t>;

constexpr int kVocab = 1000;
constexpr LogitFormat kFormat{1024, 1024, 0.001f, 30000};
const std::vector<int32_t> kHistory = {3, 500, 3, 999, 1010, 7};

Logits make_logits() {
  std::mt19937 random(0);
  Logits logits(kFormat.size, 65535);
  for (int id = 0; id < kVocab; ++id) logits[id] = 20000 + random() % 7000;
  for (int rank = 0; rank < 12; ++rank) logits[(3 + rank * 497) % kVocab] = 33000 - 400 * rank;
  logits[999] = 29500;  // a negative logit for the penalty
  return logits;
}

// The textbook pipeline, in doubles and with a full sort.
std::vector<double> probabilities(const Logits& logits, const qnn_llama_sampling& s) {
  std::vector<double> p(kFormat.size);
  for (int id = 0; id < kVocab; ++id) {
    double logit = (logits[id] - kFormat.zero_point) * double(kFormat.scale);
    if (std::count(kHistory.begin(), kHistory.end(), id)) {
      logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    }
    p[id] = std::exp(logit / s.temperature);
  }
  std::vector<int> order(kVocab);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return p[a] > p[b]; });
  const auto normalize = [&] {
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    for (double& value : p) value /= total;
  };
  for (int rank = s.top_k; rank > 0 && rank < kVocab; ++rank) p[order[rank]] = 0;
  normalize();
  double before = 0;
  for (const int id : order) {
    const bool outside = before > 0 && before >= s.top_p;
    before += p[id];
    if (outside || p[id] < s.min_p * p[order[0]]) p[id] = 0;
  }
  normalize();
  return p;
}

}  // namespace

TEST(draws_follow_the_distribution) {
  constexpr int kDraws = 6000;
  const Logits logits = make_logits();
  Sampler sampler(kVocab, kFormat);
  const qnn_llama_sampling cases[] = {{1, 0, 1, 0, 1, 0},
                                      {0.5, 0, 1, 0, 1, 0},
                                      {2, 5, 1, 0, 1, 0},
                                      {3, 40, 1, 0, 1, 0},
                                      {1, 0, 0.7f, 0, 1, 0},
                                      {1, 0, 1, 0.2f, 1, 0},
                                      {1, 0, 1, 0, 1.5f, 0},
                                      {1, 0, 0, 0, 1, 0},
                                      {2, 0, 0.4f, 0, 1, 0},
                                      {1, 5000, 1, 1, 1, 0},
                                      {1.5, 8, 0.9f, 0.3f, 1.2f, 0},
                                      {2, 0, 0.3f, 0.05f, 1, 0},
                                      {2, 0, 0.95f, 0.1f, 1, 0},
                                      {2, 0, 0.98f, 0, 1, 0},
                                      {9, 0, 1, 0, 1, 0}};
  for (qnn_llama_sampling settings : cases) {
    const std::vector<double> p = probabilities(logits, settings);
    std::vector<int> seen(kFormat.size);
    for (settings.seed = 0; settings.seed < kDraws; ++settings.seed) {
      sampler.configure(settings);
      ++seen[sampler.sample(Logits(logits).data(), kHistory)];
    }
    // Pearson's test, over bins that are filled until they expect 20 draws.
    double chi_square = 0, expected = 0, observed = 0;
    int bins = 0;
    for (int id = 0; id < kFormat.size; ++id) {
      CHECK(p[id] > 0 || seen[id] == 0);
      expected += p[id] * kDraws, observed += seen[id];
      if (expected < 20) continue;
      chi_square += std::pow(observed - expected, 2) / expected;
      ++bins, expected = observed = 0;
    }
    CHECK(chi_square < bins + 4 * std::sqrt(2.0 * bins));
  }
}

TEST(a_draw_is_the_largest_sum_of_logit_and_noise) {
  const Logits logits = make_logits();
  Sampler sampler(kVocab, kFormat);
  for (qnn_llama_sampling settings : {qnn_llama_sampling{1, 0, 1, 0, 1, 0},
                                      {4, 0, 1, 0, 1, 0},
                                      {3, 40, 1, 0, 1, 0},
                                      {2, 0, 0.9f, 0, 1, 0},
                                      {2, 0, 1, 0.03f, 1, 0}}) {
    const std::vector<double> p = probabilities(logits, settings);
    for (; settings.seed < 100; ++settings.seed) {
      const GumbelNoise noise(settings.seed, kHistory.size());
      std::vector<double> sums(kVocab);
      for (int id = 0; id < kVocab; ++id) sums[id] = std::log(p[id]) + noise(id);
      sampler.configure(settings);
      CHECK(sampler.sample(Logits(logits).data(), kHistory) ==
            std::max_element(sums.begin(), sums.end()) - sums.begin());
    }
  }
}

// Two graphs give logprobs that differ by about 0.002. Here that would change at least 1% of the
// draws from a cumulative distribution.
TEST(slightly_different_logits_give_the_same_draws) {
  std::mt19937 random(2);
  Sampler sampler(kVocab, kFormat);
  for (qnn_llama_sampling settings :
       {qnn_llama_sampling{1, 0, 1, 0, 1, 0}, {1, 0, 0.95f, 0, 1, 0}, {0.7f, 200, 1, 0, 1, 0}}) {
    int changed = 0;
    for (; settings.seed < 1000; ++settings.seed) {
      Logits cold(kFormat.size), warm(kFormat.size);
      for (int id = 0; id < kVocab; ++id) {
        cold[id] = 30000 + random() % 2000;
        warm[id] = cold[id] + random() % 5 - 2;
      }
      sampler.configure(settings);
      changed += sampler.sample(cold.data(), {}) != sampler.sample(warm.data(), {});
    }
    const bool cuts = settings.top_k > 0 || settings.top_p < 1;  // a token may then cross the edge
    CHECK(changed <= (cuts ? 10 : 5));
  }
}

TEST(the_noise_is_gumbel_and_independent_within_a_block) {
  constexpr int kSeeds = 4000;
  constexpr double kMean = 0.5772157, kVariance = 1.6449341;
  double sum = 0, squares = 0, products = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const GumbelNoise noise(seed, 7);
    double total = 0, largest = -1e9;
    for (size_t id = kLogitBlock; id < 2 * kLogitBlock; ++id) {
      const double value = noise(id), centred = value - kMean;
      products += total * centred, total += centred, squares += centred * centred;
      largest = std::max(largest, value);
    }
    sum += total;
    CHECK(largest == noise.largest_in(1));
  }
  const double count = kSeeds * kLogitBlock;
  CHECK(std::abs(sum / count) < 0.01 && std::abs(squares / count - kVariance) < 0.03);
  CHECK(std::abs(products / (count * (kLogitBlock - 1) / 2)) < 0.002);
}

TEST(the_noise_has_the_same_bits_on_every_cpu) {
  for (const double x : {1e-300, 0x1p-53, 0.3, 0.7071, 0.70711, 1 - 0x1p-53, 1.0, 1.4143, 37.0}) {
    CHECK(std::abs(portable_log(x) - std::log(x)) <= 1e-13 * std::abs(std::log(x)));
  }
  const GumbelNoise noise(42, 1000);
  Xxh64 hash;
  for (size_t id = 0; id < 5000; ++id) hash.update(bytes_of(noise(id)));
  CHECK(hash.digest() == 0x46F1433C0A42589D);
}

TEST(every_allowed_token_is_drawn_and_no_other) {
  TokenMask mask(kVocab);
  const std::set<int32_t> allowed = {130, 255, 256, 700};  // none in the first or the last block
  for (const int32_t id : allowed) mask.allow(id);
  Sampler sampler(kVocab, kFormat);
  for (qnn_llama_sampling settings :
       {qnn_llama_sampling{1, 0, 1, 0, 1, 0}, {1, 0, 0.9f, 0, 1, 0}, {1, 0, 1, 0.5f, 1, 0}}) {
    std::set<int32_t> drawn;
    for (; settings.seed < 200; ++settings.seed) {
      sampler.configure(settings);
      drawn.insert(sampler.sample(Logits(kFormat.size, 0).data(), {}, &mask));
    }
    CHECK(drawn == allowed);
  }
}

TEST(one_seed_gives_new_draws_at_each_position) {
  Logits flat(kFormat.size, 100);
  Sampler sampler(kVocab, kFormat);
  sampler.configure({1, 0, 1, 0, 1, 42});
  std::set<int32_t> drawn;
  for (std::vector<int32_t> history = {0}; history.size() <= 200; history.push_back(0)) {
    const int32_t id = sampler.sample(flat.data(), history);
    CHECK(id < kVocab && id == sampler.sample(flat.data(), history));
    drawn.insert(id);
  }
  CHECK(drawn.size() > 160);
}

TEST(greedy_takes_the_first_of_the_largest) {
  std::mt19937 random(1);
  for (const int vocab : {1, 7, 127, 128, 129, 1000}) {
    Sampler sampler(vocab, kFormat);
    for (int round = 0; round < 50; ++round) {
      Logits logits(vocab);
      for (uint16_t& value : logits) value = round % 2 ? random() : random() % 50 * 1000;
      const int32_t best = std::max_element(logits.begin(), logits.end()) - logits.begin();
      for (const qnn_llama_sampling settings :
           {qnn_llama_sampling{0, 0, 1, 0, 1, 0}, {1, 1, 1, 0, 1, 0}, {1e30f, 0, 0, 0, 1, 0}}) {
        sampler.configure(settings);
        CHECK(sampler.sample(logits.data(), {}) == best);
      }
      sampler.configure({1e-30f, 0, 1, 0, 1, 0});
      CHECK(logits[sampler.sample(logits.data(), {})] == logits[best]);
    }
  }
}

TEST(block_maxima_see_every_lane) {
#if defined(__aarch64__)
  CHECK(vector_instructions() == std::string("NEON"));
#endif
  const size_t count = 2 * kLogitBlock + 5;
  for (const uint16_t peak : {0x7FFF, 0x8000, 0xFFFF}) {
    for (size_t at = 0; at < count; ++at) {
      Logits values(1 + count, peak - 1), maxima(3), expected(3, peak - 1);
      values[1 + at] = expected[at / kLogitBlock] = peak;
      block_maxima(values.data() + 1, count, maxima.data());  // off any alignment
      CHECK(maxima == expected);
    }
  }
}

TEST(settings_out_of_range_are_named) {
  Sampler sampler(kVocab, kFormat);
  CHECK_FAILS(kInvalidArgument, "temperature is -1", sampler.configure({-1, 0, 1, 0, 1, 0}));
  CHECK_FAILS(kInvalidArgument, "temperature", sampler.configure({NAN, 0, 1, 0, 1, 0}));
  CHECK_FAILS(kInvalidArgument, "top-k", sampler.configure({1, -1, 1, 0, 1, 0}));
  CHECK_FAILS(kInvalidArgument, "min-p", sampler.configure({1, 0, 1, 2, 1, 0}));
  CHECK_FAILS(kInvalidArgument, "penalty", sampler.configure({1, 0, 1, 0, 0, 0}));
}

#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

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

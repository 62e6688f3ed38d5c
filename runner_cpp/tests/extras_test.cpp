// Masks, penalties and logprobs, alone and in the generator.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "check.h"
#include "masks/constraint.h"
#include "toy_model.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

using Logits = std::vector<uint16_t>;

constexpr int kVocab = 301;
constexpr LogitFormat kFormat{320, 320, 0.001f, 30000};

TokenMask mask_of(const std::set<int32_t>& ids, int size = kVocab) {
  TokenMask mask(size);
  for (const int32_t id : ids) mask.allow(id);
  return mask;
}

// A generator on the toy model, whose steps of 4 tokens verify guesses.
struct Rig {
  explicit Rig(bool rescored = false, bool guess = true)
      : toy({{{1, 128, 128}, {4, 128, 128}, {8, 128, 128}}, {1, 4}, false, 2, rescored}),
        model(toy.session.model()),
        generator(model.manifest, *model.tokenizer, *toy.program, options(guess)),
        constraint(*model.tokenizer, model.manifest.vocab_size, model.manifest.stop_ids) {
    request.max_tokens = -1;
    request.sampling = {0, 0, 1, 0, 1, 0};
  }
  static qnn_llama_options options(bool guess) {
    qnn_llama_options options{};
    options.no_guess = !guess;
    return options;
  }

  qnn_llama_reply run(const Ids& prompt) {
    return generator.generate(prompt, request, false, std::atomic<bool>(false), extras);
  }
  qnn_llama_reply run(const Ids& prompt, const std::string& schema) {
    ReplyRules rules;
    rules.content = ReplyRules::Content::kSchema;
    rules.schema = Json::parse(schema);
    constraint.start(rules);
    extras.constraint = &constraint;
    return run(prompt);
  }

  Toy toy;
  const Model& model;
  Generator generator;
  Constraint constraint;
  qnn_llama_request request{};
  Extras extras;
};

}  // namespace

TEST(masked_tokens_are_never_drawn) {
  const std::set<int32_t> allowed = {9, 130, 300};
  const TokenMask mask = mask_of(allowed);
  const Ids history = {0, 1, 9, 130, 300, 1};
  Sampler sampler(kVocab, kFormat);
  for (const uint16_t level : {0, 1, 30000, 65535}) {
    for (qnn_llama_sampling settings : {qnn_llama_sampling{0, 0, 1, 0, 1, 0},
                                        {1e30f, 0, 1, 0, 1, 0},
                                        {1, 2, 1, 0, 100, 0},
                                        {1, 50, 0.99f, 0.01f, 0.01f, 0}}) {
      std::set<int32_t> drawn;
      for (; settings.seed < 60; ++settings.seed) {
        Logits logits(kFormat.size, settings.seed % 2 ? level : 65535);
        for (const int32_t id : allowed) logits[id] = level;
        sampler.configure(settings, {settings.seed % 3 - 1.0, 0});
        drawn.insert(sampler.sample(logits.data(), history, &mask));
      }
      // The three are tied, so they come in the order of their ids.
      const int expected = settings.temperature == 0 ? 1 : settings.top_k == 2 ? 2 : 3;
      CHECK(drawn == std::set<int32_t>(allowed.begin(), std::next(allowed.begin(), expected)));
    }
  }
}

TEST(presence_and_frequency_count_only_the_reply) {
  Sampler sampler(kVocab, kFormat);
  sampler.configure({0, 0, 1, 0, 2, 0}, {0.5, -0.125}, 2);
  for (int round = 0; round < 2; ++round) {
    Logits logits(kFormat.size, 34000);
    sampler.sample(logits.data(), {0, 1, 1, 2, 2, 2, 310});
    CHECK(Logits(&logits[0], &logits[4]) ==
          Logits{32000, 32000 - 500 + 125, 32000 - 500 + 375, 34000});
  }
  CHECK_FAILS(kInvalidArgument, "presence penalty is 3",
              sampler.configure({0, 0, 1, 0, 1, 0}, {3, 0}));
  CHECK_FAILS(kInvalidArgument, "frequency penalty",
              sampler.configure({0, 0, 1, 0, 1, 0}, {0, NAN}));
}

TEST(logprobs_are_the_log_softmax) {
  std::mt19937 random(0);
  Logits logits(kFormat.size, 65535);
  for (int id = 0; id < kVocab; ++id) logits[id] = 20000 + random() % 100 * 100;
  const TokenMask few = mask_of({3, 77, 300});
  Logprobs logprobs(kVocab, kFormat);
  for (const TokenMask* mask : {static_cast<const TokenMask*>(nullptr), &few}) {
    Ids ids;
    double total = 0;
    for (int id = 0; id < kVocab; ++id) {
      if (!mask || mask->allows(id)) ids.push_back(id), total += std::exp(logits[id] * 0.001);
    }
    std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    for (const size_t count : {0, 1, 20}) {
      logprobs.read(logits.data(), mask, count);
      CHECK(logprobs.top().size() == std::min(count, ids.size()));
      for (size_t rank = 0; rank < ids.size(); ++rank) {
        const float logprob = logprobs.of(ids[rank]);
        CHECK(std::abs(logprob - (logits[ids[rank]] * 0.001 - std::log(total))) < 1e-5);
        CHECK(rank >= count ||
              (logprobs.top()[rank].id == ids[rank] && logprobs.top()[rank].logprob == logprob));
      }
    }
  }
}

TEST(the_callback_sees_each_token_and_allocates_nothing) {
  Rig rig;
  rig.request.max_tokens = 30;
  rig.extras.top_logprobs = 2;
  rig.extras.penalties = {2, 2};
  Ids ids;
  ids.reserve(30);
  int overruled = 0;
  rig.extras.on_token = [&](const DrawnToken& token) {
    CHECK(token.text == rig.model.tokenizer->bytes(token.id) && token.top_count == 2);
    CHECK(token.top[0].logprob > -0.4 && token.logprob <= token.top[0].logprob);
    overruled += token.id != token.top[0].id;  // logprobs come before the penalties
    ids.push_back(token.id);
    return ids.size() < 20;
  };
  const Ids prompt = sequence(5);
  const size_t before = test::allocations;
  const qnn_llama_reply reply = rig.run(prompt);
  CHECK(test::allocations == before && overruled > 0);
  CHECK(reply.stop_reason == QNN_LLAMA_STOP_CANCELLED &&
        ids == Ids(reply.output_ids, reply.output_ids + reply.output_count));
  rig.extras.top_logprobs = 21;
  CHECK_FAILS(kInvalidArgument, "top_logprobs is 21", rig.run(prompt));
}

// The toy's estimates favour the letters a to g, and the rows of all other tokens give exactly 0.
TEST(the_rescorer_takes_its_candidates_from_the_mask) {
  const Toy toy({{{1, 64, 64}}, {1}, false, 2, true});
  Rescorer rescorer(toy.session.model().manifest);
  const Logits query(7, 32768 + 500);
  for (const std::set<int32_t>& allowed :
       {std::set<int32_t>{'b', 'z', 261}, {1, 2, 3, 4, 5, 6, 7, 'b'}}) {
    Logits logits(272, 0);
    std::fill_n(&logits['a'], 7, 20000);
    const TokenMask mask = mask_of(allowed, 262);
    rescorer.rescore(logits.data(), query.data(), &mask);
    for (const int32_t id : allowed) {
      CHECK(id == 7 ? logits[id] < 30000 : logits[id] == (id == 'b' ? 30500 : 30000));
    }
  }
}

TEST(forced_tokens_save_steps_and_change_nothing) {
  const std::string word = R"("cabbagefacedbead")", constant = R"({"const":)" + word + "}";
  const std::string any = R"({"type":"string","minLength":30,"maxLength":30})";
  for (const bool rescored : {false, true}) {
    for (const float temperature : {0.f, 1.f}) {
      Rig plain(rescored, false), guessing(rescored, true);
      plain.request.sampling = guessing.request.sampling = {temperature, 0, 1, 0, 1, 7};
      for (const int size : {1, 6}) {  // the first takes the logits that the file stores
        for (const std::string& schema : {constant, any}) {
          const qnn_llama_reply slow = plain.run(sequence(size), schema),
                                fast = guessing.run(sequence(size), schema);
          CHECK(slow.stop_reason == QNN_LLAMA_STOP_ID && std::string(fast.text) == slow.text);
          const std::string text = Json::parse(slow.text).text();
          CHECK(schema == any ? text.size() >= 32 : text == word);
          // Each step verifies three of the word's 16 letters.
          CHECK(schema == any || (rescored && temperature > 0) ||
                fast.decode_steps + 12 <= slow.decode_steps);
        }
      }
    }
  }
}

// The host's work for a decoding step at Qwen3-1.7B's shape, with a rescored head, and the
// checksum's speed. It prints one line of JSON.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <iterator>
#include <random>

#include "../tests/text/sample.h"
#include "base/json.h"
#include "base/xxh64.h"
#include "engine/half.h"
#include "generate/block_maxima.h"
#include "generate/generator.h"

namespace qnn_llama {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLayers = 28, kKvHeads = 8, kHeadDim = 128, kHidden = 2048, kLogits = 151936;
constexpr int kVocab = 151669, kContext = 1024, kTree = 32;
constexpr size_t kCandidates = 256;
// One of these few tokens wins each row, so that about two guesses a step hold, as in a real chat.
constexpr int kWinners = 7;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Takes the place of the graphs, and keeps its own time so that it can be left out.
class IdleProgram final : public Program {
 public:
  explicit IdleProgram(const Manifest& manifest) {
    for (const Step& step : manifest.steps) {
      const size_t n = step.tokens;
      Idle& method = methods_[step.segments[0].method];
      method.input_bytes = {4 * n, 2 * n * kHeadDim, 2 * n * kHeadDim, 2 * n * (step.slots + n)};
      method.output_bytes = {2 * n * kHidden};
      for (const CacheEntry& entry : manifest.cache) {
        method.input_bytes.push_back(entry.slot_bytes() * step.slots);
        method.output_bytes.push_back(entry.slot_bytes() * n);
      }
    }
    for (const Head& head : manifest.heads) {
      const size_t n = head.tokens;
      Idle& method = methods_[head.method];
      method.input_bytes = {2 * n * kHidden};
      method.output_bytes = {2 * n * kLogits, 2 * n * kHidden};
      method.write = [this, n](char* out) { write_logits(reinterpret_cast<uint16_t*>(out), n); };
    }
    // A bulk of unlikely tokens with a deviation of 2.5 nats, and a few dozen likely ones.
    std::normal_distribution<double> bulk(25000, 2500);
    for (uint16_t& value : logits_) value = static_cast<uint16_t>(bulk(random_));
    for (int i = 0; i < 100; ++i) logits_[random_() % logits_.size()] = 38000 + random_() % 6000;
  }

  Method& method(const std::string& name) override { return methods_.at(name); }
  Allocator& allocator() override { return allocator_; }

  double own_seconds = 0;

 private:
  struct Idle final : Method {
    void run(char* const*, char* const* outputs) override { write(outputs[0]); }
    std::function<void(char*)> write = [](char*) {};
  };

  void write_logits(uint16_t* out, size_t rows) {
    const auto start = Clock::now();
    for (; rows > 0; --rows, out += kLogits) {
      std::copy_n(&logits_[random_() % kLogits], kLogits, out);
      std::fill_n(out, kWinners, 0);
      out[random_() % kWinners] = 48000;
    }
    own_seconds += seconds_since(start);
  }

  std::map<std::string, Idle> methods_;
  std::vector<uint16_t> logits_ = std::vector<uint16_t>(2 * kLogits);
  std::mt19937 random_;
  HeapAllocator allocator_;
};

// The rows are zeros, so the offsets are the exact logits. One token in 8 of those is likely.
std::string make_offsets() {
  std::mt19937 random(1);
  std::vector<int32_t> offsets(kLogits);
  for (int32_t& value : offsets) value = random() % 8 ? 7000 : 13000 + random() % 6000;
  std::fill_n(offsets.begin(), kWinners, 21000);
  return sample::raw(offsets);
}

// As large as an export's, but with only the search to be done.
std::string make_guesses() {
  std::vector<Ngram> table(26000);
  for (size_t i = 0; i < table.size(); ++i) table[i].key = UINT32_MAX / table.size() * i;
  return sample::raw(table);
}

// Of the sizes that an export trains.
DrafterWeights make_drafter(std::string_view zeros) {
  const auto matrix = [&](size_t outputs, size_t inputs) {
    zeros.remove_prefix(outputs * inputs);
    return Matrix{outputs, inputs, zeros, zeros, zeros};
  };
  const auto layer = [&] { return DrafterWeights::Layer{matrix(1024, 256), matrix(256, 512)}; };
  return {
      5,    0, matrix(kLogits, 256), matrix(256, kHidden), {layer(), layer()}, matrix(2049, 256),
      zeros};
}

Manifest make_manifest(std::string_view zeros, std::string_view offsets, std::string_view guesses) {
  Manifest manifest{};
  Segment segment{"", {"ids", "rows:cos", "rows:sin", "mask"}, {"hidden"}};
  for (size_t i = 0; i < 2 * kLayers; ++i) {
    const size_t inner = i % 2 ? kHeadDim : 1;  // keys are transposed, as the exporter has them
    manifest.cache.push_back(
        {cat("kv", i), cat("new", i), kKvHeads * kHeadDim / inner, inner, 1, 128});
    segment.inputs.push_back(manifest.cache.back().name);
    segment.outputs.push_back(manifest.cache.back().update);
  }
  manifest.sections["cos"] = manifest.sections["sin"] = zeros;
  manifest.variants = {{"", "", zeros, "", zeros}};
  manifest.sections["guesses"] = guesses;
  manifest.vocab_size = kVocab;
  manifest.mask = {65535, 0};
  manifest.logits = {kLogits, kLogits, 0.001f, 25000};
  manifest.rescoring = {kCandidates, kHidden, 1, zeros, zeros, offsets};
  for (const int tokens : {kTree, 128}) {
    segment.method = cat("step", tokens);
    manifest.steps.push_back({tokens, kContext, kContext, "hidden", {segment}, 0});
  }
  manifest.heads = {{1, "head", 0}, {kTree, "heads", 0}};
  return manifest;
}

// The pass over all of Qwen3.5-2B's recurrent state, after a tree of which two tokens are kept.
double state_ms() {
  const RecurrentLayer sizes{"", "", "", "", 0, 16, 16, 128, 128, 4};
  const size_t each = sizes.state_size() + sizes.window_size();
  std::vector<uint16_t> memory(18 * each, kHalfOne), changes(2 * sizes.channels(), 0);
  std::vector<RecurrentState::Layer> layers;
  for (uint16_t* own = memory.data(); own < memory.data() + memory.size(); own += each) {
    layers.push_back({&sizes, own, own + sizes.state_size(), changes.data(), changes.data()});
  }
  RecurrentState state(layers);
  const int rows[] = {0, 1};
  const auto start = Clock::now();
  state.advance(rows, 2, /*whole=*/false);
  return 1000 * seconds_since(start);
}

void measure() {
  const std::string zeros(kLogits * kHidden, 0), tables = sample::section(sample::arrays(1, {}));
  const std::string offsets = make_offsets(), guesses = make_guesses();
  Manifest manifest = make_manifest(zeros, offsets, guesses);
  const Tokenizer tokenizer(tables.data(), tables.size());
  IdleProgram program(manifest);

  const auto median = [](auto trial) {
    double results[5];
    std::generate(std::begin(results), std::end(results), trial);
    std::sort(std::begin(results), std::end(results));
    return results[2];
  };
  const auto step = [&](qnn_llama_sampling sampling, bool guess = true) {
    qnn_llama_options options{};
    options.no_guess = !guess;
    Generator generator(manifest, tokenizer, program, options);
    const char* stops[] = {"\n\nUser:"};
    qnn_llama_request request{};
    request.max_tokens = -1;
    request.sampling = sampling;
    request.stop_strings = stops;
    request.stop_string_count = 1;
    qnn_llama_reply reply;
    const double ms = median([&] {
      program.own_seconds = 0;
      reply = generator.generate({0}, request, false, std::atomic<bool>(false));
      return (reply.decode_ms - 1000 * program.own_seconds) / reply.decode_steps;
    });
    const double tokens = (reply.output_count - 1.0) / reply.decode_steps;
    return Json::object({{"ms", ms}, {"tokens", tokens}});
  };
  const double checksum = median([&] {
    const auto start = Clock::now();
    xxh64(zeros);
    return zeros.size() / seconds_since(start) / 1e9;
  });
  manifest.drafter = make_drafter(zeros);
  const Json drafted = step({0.6f, 20, 0.95f, 0, 1, 0});
  manifest.drafter.reset();
  const Json figures = Json::object({
      {"instructions", vector_instructions()},
      {"no_guess", step({0, 0, 1, 0, 1, 0}, false)},
      {"greedy", step({0, 0, 1, 0, 1, 0})},
      {"top_k_top_p", step({0.6f, 20, 0.95f, 0, 1, 0})},
      {"with_drafter", drafted},
      {"with_penalty", step({0.7f, 50, 0.8f, 0.05f, 1.1f, 0})},
      {"top_p_alone", step({0.6f, 0, 0.9f, 0, 1, 0})},
      {"temperature_alone", step({1, 0, 1, 0, 1, 0})},
      {"recurrent_state_ms", median(state_ms)},
      {"checksum_gb_per_s", checksum},
  });
  std::cout << figures.text() << "\n";
}

}  // namespace
}  // namespace qnn_llama

int main() try { qnn_llama::measure(); } catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}

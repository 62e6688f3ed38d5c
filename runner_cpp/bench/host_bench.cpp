// The host's work for a decoding step at Qwen3-1.7B's shape, with a rescored head, and the
// checksum's speed. It prints one line of JSON.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <iterator>
#include <random>

#include "../tests/text/sample.h"
#include "base/json_writer.h"
#include "base/xxh64.h"
#include "generate/block_maxima.h"
#include "generate/generator.h"

namespace qnn_llama {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLayers = 28, kKvHeads = 8, kHeadDim = 128, kHidden = 2048, kLogits = 151936;
constexpr int kVocab = 151669, kContext = 1024;
constexpr size_t kCandidates = 256;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Takes the place of the graphs, and keeps its own time so that it can be left out.
class IdleProgram final : public Program {
 public:
  explicit IdleProgram(const Manifest& manifest) {
    step_.input_bytes = {4, 2 * kHeadDim, 2 * kHeadDim, 2 * kContext};
    step_.output_bytes = {2 * kHidden};
    for (const CacheEntry& entry : manifest.cache) {
      step_.input_bytes.push_back(entry.slot_bytes() * (kContext - 1));
      step_.output_bytes.push_back(entry.slot_bytes());
    }
    head_.input_bytes = {2 * kHidden};
    head_.output_bytes = {2 * kLogits, 2 * kHidden};
    // A bulk of unlikely tokens with a deviation of 2.5 nats, and a few dozen likely ones.
    std::mt19937 random(0);
    std::normal_distribution<double> bulk(25000, 2500);
    head_.logits.resize(2 * kLogits);
    for (uint16_t& value : head_.logits) value = static_cast<uint16_t>(bulk(random));
    for (int i = 0; i < 100; ++i) head_.logits[random() % (2 * kLogits)] = 38000 + random() % 6000;
  }

  Method& method(const std::string& name) override {
    return name == "head" ? head_ : static_cast<Method&>(step_);
  }
  Allocator& allocator() override { return allocator_; }
  double own_seconds() const { return head_.seconds; }

 private:
  struct IdleStep final : Method {
    void run(char* const*, char* const*) override {}
  } step_;
  struct IdleHead final : Method {
    void run(char* const*, char* const* outputs) override {
      const auto start = Clock::now();
      std::memcpy(outputs[0], &logits[random() % kLogits], 2 * kLogits);
      seconds += seconds_since(start);
    }
    std::vector<uint16_t> logits;
    std::mt19937 random;
    double seconds = 0;
  } head_;
  HeapAllocator allocator_;
};

// The rows are zeros, so the offsets are the exact logits. One token in 8 of those is likely.
std::string make_offsets() {
  std::mt19937 random(1);
  std::vector<int32_t> offsets(kLogits);
  for (int32_t& value : offsets) value = random() % 8 ? 7000 : 13000 + random() % 6000;
  return sample::raw(offsets);
}

Manifest make_manifest(std::string_view zeros, std::string_view offsets) {
  Manifest manifest{};
  Segment segment{"step", {"ids", "rows:cos", "rows:sin", "mask"}, {"hidden"}};
  for (size_t i = 0; i < 2 * kLayers; ++i) {
    const size_t inner = i % 2 ? kHeadDim : 1;  // keys are transposed, as the exporter has them
    manifest.cache.push_back(
        {cat("kv", i), cat("new", i), kKvHeads * kHeadDim / inner, inner, 1, 128});
    segment.inputs.push_back(manifest.cache.back().name);
    segment.outputs.push_back(manifest.cache.back().update);
  }
  for (const char* name : {"cos", "sin", "prefix_cache", "prefix_logits"}) {
    manifest.sections[name] = zeros;
  }
  manifest.vocab_size = kVocab;
  manifest.mask = {65535, 0};
  manifest.logits = {kLogits, kLogits, 0.001f, 25000};
  manifest.rescoring = {kCandidates, kHidden, 1, zeros, zeros, offsets};
  manifest.steps = {{1, kContext, kContext - 1, "hidden", {segment}, 0}};
  manifest.heads = {{1, "head", 0}};
  return manifest;
}

void measure() {
  const std::string zeros(kLogits * kHidden, 0), tables = sample::section(sample::arrays(1, {}));
  const std::string offsets = make_offsets();
  const Manifest manifest = make_manifest(zeros, offsets);
  const Tokenizer tokenizer(tables.data(), tables.size());
  IdleProgram program(manifest);
  Generator generator(manifest, tokenizer, program, {});

  const auto median = [](auto trial) {
    double results[5];
    std::generate(std::begin(results), std::end(results), trial);
    std::sort(std::begin(results), std::end(results));
    return results[2];
  };
  const auto ms_per_token = [&](qnn_llama_sampling sampling) {
    const char* stops[] = {"\n\nUser:"};
    qnn_llama_request request{};
    request.max_tokens = -1;
    request.sampling = sampling;
    request.stop_strings = stops;
    request.stop_string_count = 1;
    return median([&] {
      const double before = program.own_seconds();
      const auto reply = generator.generate({0}, request, false, std::atomic<bool>(false));
      return (reply.decode_ms - 1000 * (program.own_seconds() - before)) / reply.decode_steps;
    });
  };
  const double checksum = median([&] {
    const auto start = Clock::now();
    xxh64(zeros);
    return zeros.size() / seconds_since(start) / 1e9;
  });
  const JsonValue figures = JsonValue::object({
      {"instructions", vector_instructions()},
      {"greedy_ms", ms_per_token({0, 0, 1, 0, 1, 0})},
      {"top_k_top_p_ms", ms_per_token({0.6f, 20, 0.95f, 0, 1, 0})},
      {"with_penalty_ms", ms_per_token({0.7f, 50, 0.8f, 0.05f, 1.1f, 0})},
      {"top_p_alone_ms", ms_per_token({0.6f, 0, 0.9f, 0, 1, 0})},
      {"temperature_alone_ms", ms_per_token({1, 0, 1, 0, 1, 0})},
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

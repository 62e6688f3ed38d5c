#include "engine/rescorer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "check.h"
#include "engine/dot.h"
#include "text/sample.h"
#include "toy_model.h"

using namespace qnn_llama;

namespace {

using Row = std::vector<uint16_t>;

template <typename T>
std::vector<T> drawn(size_t count, int low, int high, std::mt19937& random) {
  std::vector<T> values(count);
  for (T& value : values) value = low + int(random() % (high - low + 1));
  return values;
}

// Against llm/artifact/README.md, with a full sort. The estimates lie between `low` and `high`.
void compare(int count, int vocab, size_t candidates, size_t width, int low, int high) {
  std::mt19937 random(count + low);
  const auto rows = drawn<int8_t>(count * width, -128, 127, random);
  const auto scales = drawn<float>(count, 1, 9, random);
  const auto offsets = drawn<int32_t>(count, -500, 500, random);
  const Row query = drawn<uint16_t>(width, 0, 65535, random);
  Row logits = drawn<uint16_t>(count, low, high, random);
  std::fill(logits.begin() + vocab, logits.end(), 65535);  // padding takes no token's place

  std::vector<int> order(std::max<size_t>(vocab, candidates));
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  order.resize(candidates);
  const auto exact = [&](int id) {
    double sum = 0;
    for (size_t i = 0; i < width; ++i) sum += rows[id * width + i] * (query[i] - 32768);
    return std::clamp(std::rint(sum * scales[id] * 3e-4) + offsets[id] + 30000, 0.0, 65535.0);
  };
  double gain = 0;
  for (const int id : order) gain += exact(id) - logits[id];
  Row expected = logits;
  for (uint16_t& value : expected) {
    value = std::clamp(value + std::floor(gain / candidates), 0.0, 65535.0);
  }
  for (const int id : order) expected[id] = exact(id);

  // A model inside another file can lie at an odd address.
  const std::string bytes = cat("x", sample::raw(rows), sample::raw(scales), sample::raw(offsets));
  const std::string_view table = std::string_view(bytes).substr(1);
  Manifest manifest{};
  manifest.vocab_size = vocab;
  manifest.logits = {count, count, 0.001f, 30000};
  manifest.rescoring = {candidates,
                        width,
                        3e-4,
                        table,
                        table.substr(rows.size()),
                        table.substr(rows.size() + 4 * count)};
  Rescorer rescorer(manifest);
  const size_t allocations = test::allocations;
  rescorer.rescore(logits.data(), query.data());
  CHECK(test::allocations == allocations && logits == expected);
}

}  // namespace

TEST(dot_is_exact_at_any_width_and_for_the_largest_values) {
  std::mt19937 random(0);
  for (const size_t width : {1, 15, 16, 17, 576, 2048, 2049, 8200}) {
    const auto row = drawn<int8_t>(width, -128, 127, random);
    const auto vector = drawn<int16_t>(width, -32768, 32767, random);
    int64_t sum = 0;
    for (size_t i = 0; i < width; ++i) sum += row[i] * vector[i];
    CHECK(dot(row.data(), vector.data(), width, row.data()) == sum);
    const std::vector<int8_t> least_row(width, -128);
    const std::vector<int16_t> least_vector(width, -32768);
    CHECK(dot(least_row.data(), least_vector.data(), width, row.data()) == int64_t(width) << 22);
  }
}

TEST(rescoring_follows_its_definition) {
  // The others rise, saturate at either end, and tie.
  for (const auto& [low, high] : {std::pair{0, 9000}, {0, 65535}, {60000, 60020}, {7, 7}}) {
    compare(5003, 4990, 64, 40, low, high);
    compare(300, 300, 1, 16, low, high);
    compare(300, 290, 200, 7, low, high);
    compare(100, 90, 100, 64, low, high);
  }
}

TEST(every_row_that_is_sampled_is_rescored) {
  toy::Spec spec{{{1, 256, 255}, {4, 256, 255}, {8, 256, 248}}, {1, 4}};
  spec.rescored = true;
  toy::Toy toy(spec);
  const toy::Ids prompt = toy::sequence(11);
  CHECK(toy.generate(prompt, 200) == toy::reference(prompt, 200) && toy.reply.verify_steps > 0);
}

TEST(a_rescoring_that_does_not_fit_the_file_is_refused) {
  toy::Spec spec;
  spec.rescored = true;
  const std::string body = spec.body();
  const auto parse = [&](const std::string& from, const std::string& to) {
    std::string json = spec.manifest();
    return Manifest::parse(json.replace(json.find(from), from.size(), to), body);
  };
  CHECK_FAILS(kBadFile, "candidates", parse(R"("candidates":7)", R"("candidates":271)"));
  CHECK_FAILS(kBadFile, "'rows' does not match", parse(R"("width":7)", R"("width":8)"));
  CHECK_FAILS(kBadFile, "no positive factor", parse(R"("factor":0.5)", R"("factor":0)"));
  CHECK_FAILS(kBadFile, "no section 'x'", parse(R"("offsets":"offsets")", R"("offsets":"x")"));
  CHECK_FAILS(kBadFile, "does not match", parse(R"("scales":"scales")", R"("scales":"rows")"));

  toy::ToyProgram plain({});  // whose head gives no query
  const Manifest manifest = Manifest::parse(spec.manifest(), body);
  CHECK_FAILS(kBadFile, "head_1", Engine(manifest, plain));
}

#include "engine/workspace.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/bytes.h"
#include "base/error.h"

namespace qnn_llama {
namespace {

using Sizes = std::map<std::string, size_t>;

constexpr std::string_view kSection = "section:", kRows = "rows:";
constexpr char kHeadInput[] = "head:input", kHeadOutput[] = "head:output",
               kHeadQuery[] = "head:query";

void require(bool condition, const std::string& name) {
  if (condition) return;
  throw Error(Code::kBadFile, cat("the manifest and the graphs disagree about '", name, "'"),
              "export the model again");
}

// The bytes of each buffer that a step's methods take.
Sizes measure(const Step& step, Program& program) {
  Sizes sizes;
  for (const Segment& segment : step.segments) {
    const auto add = [&](const std::vector<std::string>& names, const std::vector<size_t>& bytes) {
      require(names.size() == bytes.size(), segment.method);
      for (size_t i = 0; i < names.size(); ++i) {
        sizes[names[i]] = std::max(sizes[names[i]], bytes[i]);
      }
    };
    const Method& method = program.method(segment.method);
    add(segment.inputs, method.input_bytes);
    add(segment.outputs, method.output_bytes);
    for (const std::string& name : segment.outputs) require(!starts_with(name, kSection), name);
  }
  return sizes;
}

void check(const Step& step, const Sizes& sizes, const Manifest& manifest, size_t hidden_bytes) {
  const auto has = [&](const std::string& name, size_t bytes_per_unit, size_t units) {
    const auto found = sizes.find(name);
    return found != sizes.end() && found->second % units == 0 &&
           found->second / units == bytes_per_unit;
  };
  const size_t mask = size_t(step.tokens) * (step.slots + step.tokens);
  require(has("ids", sizeof(int32_t), step.tokens), "ids");
  const bool opens = step.slots == 0;
  require(opens ? !sizes.count("mask") : has("mask", 1, mask) || has("mask", 2, mask), "mask");
  require(has(step.output, hidden_bytes, step.tokens) && !starts_with(step.output, kSection),
          step.output);
  for (const CacheEntry& entry : manifest.cache) {
    require(opens ? !sizes.count(entry.name) : has(entry.name, entry.slot_bytes(), step.slots),
            entry.name);
    require(has(entry.update, entry.slot_bytes(), step.tokens), entry.update);
    require(entry.name != entry.update, entry.name);
    require(!starts_with(entry.name, kSection) && !starts_with(entry.update, kSection), entry.name);
  }
  std::set<std::string> names;
  for (const RecurrentLayer& layer : manifest.recurrent) {
    for (const auto& [name, size] : {std::pair(layer.state, layer.state_size()),
                                     {layer.update, layer.update_size(step)},
                                     {layer.window, layer.window_size()},
                                     {layer.window_update, step.tokens * layer.channels()}}) {
      require(has(name, 2, size) && !starts_with(name, kSection) && names.insert(name).second,
              name);
    }
    const size_t window = layer.taps - 1;
    require(!sizes.count("taps") || has("taps", 2, window * step.tokens * (window + step.tokens)),
            "taps");
  }
  if (const auto found = sizes.find("ancestors"); found != sizes.end()) {
    const size_t piece = found->second / 2 / step.tokens;
    const bool fits =
        piece > 0 && step.tokens % piece == 0 && (step.whole_state || int(piece) == step.tokens);
    require(fits && !manifest.recurrent.empty(), "ancestors");
  }
}

}  // namespace

void BoundStep::set_token(int row, int32_t id, int position) const {
  ids[row] = id;
  for (const auto& [buffer, table, bytes] : rows) {
    std::memcpy(buffer + row * bytes, table.data() + position * bytes, bytes);
  }
}

Workspace::Workspace(const Manifest& manifest, Program& program) {
  if (manifest.readout) hidden_bytes = manifest.readout->hidden * sizeof(uint16_t);
  Sizes largest;
  const auto need = [&](const std::string& name, size_t bytes) {
    if (!starts_with(name, kSection)) largest[name] = std::max(largest[name], bytes);
  };
  for (const Head& head : manifest.heads) {
    const Method& method = program.method(head.method);
    const size_t column = head.tokens * sizeof(uint16_t);
    std::vector<size_t> outputs = {column * manifest.logits.size};
    if (manifest.rescoring) outputs.push_back(column * manifest.rescoring->width);
    require(method.input_bytes.size() == 1 && method.output_bytes == outputs, head.method);
    if (head.tokens == 1) hidden_bytes = method.input_bytes[0];
    require(method.input_bytes[0] == head.tokens * hidden_bytes, head.method);
    need(kHeadInput, method.input_bytes[0]);
    need(kHeadOutput, outputs[0]);
    if (manifest.rescoring) need(kHeadQuery, outputs[1]);
  }
  require(!manifest.drafter || manifest.drafter->entry.inputs * sizeof(uint16_t) == hidden_bytes,
          "the drafter");
  std::vector<std::pair<const Step*, Sizes>> measured;
  const auto add = [&](const Step& step) {
    const Sizes& sizes = measured.emplace_back(&step, measure(step, program)).second;
    check(step, sizes, manifest, hidden_bytes);
    for (const auto& [name, bytes] : sizes) need(name, bytes);
  };
  for (const Step& step : manifest.steps) add(step);
  if (manifest.opening) add(*manifest.opening);
  const int slots = manifest.cache_slots();
  for (const CacheEntry& entry : manifest.cache) need(entry.name, entry.slot_bytes() * slots);
  for (const Factor& factor : manifest.factors) {
    require(largest.count(factor.name) && largest[factor.name] == factor.bytes, factor.name);
  }

  allocate(largest, program.allocator());
  for (const auto& [step, sizes] : measured) steps[step] = bind(*step, sizes, manifest, program);
  for (const Head& head : manifest.heads) {
    heads.push_back({&program.method(head.method), {buffer(kHeadInput)}, {buffer(kHeadOutput)}});
    if (manifest.rescoring) heads.back().outputs.push_back(buffer(kHeadQuery));
    heads.back().prepare();
  }
  program.load();
  notes = program.note() + program.allocator().note(block_.get());
}

KvCache Workspace::cache(const Manifest& manifest) const {
  std::vector<KvCache::Tensor> tensors;
  for (const CacheEntry& entry : manifest.cache) {
    tensors.push_back({&entry, buffer(entry.name), buffer(entry.update)});
  }
  return {std::move(tensors), manifest.cache_slots()};
}

// One block holds them all: on a device each block costs a descriptor and a mapping on the DSP.
void Workspace::allocate(const Sizes& sizes, Allocator& allocator) {
  size_t total = 0;
  for (const auto& [name, bytes] : sizes) {
    offsets_[name] = total;
    total += (bytes / Allocator::kAlignment + 1) * Allocator::kAlignment;
  }
  block_ = allocator.allocate(total);
  std::memset(block_.get(), 0, total);
}

BoundStep Workspace::bind(const Step& step, const Sizes& sizes, const Manifest& manifest,
                          Program& program) {
  BoundStep bound;
  bound.ids = reinterpret_cast<int32_t*>(buffer("ids"));
  if (step.slots > 0) {
    bound.mask = buffer("mask");
    bound.mask_bytes = sizes.at("mask") / step.tokens / (step.slots + step.tokens);
  }
  if (sizes.count("ancestors")) {
    bound.ancestors = reinterpret_cast<uint16_t*>(buffer("ancestors"));
    bound.piece = static_cast<int>(sizes.at("ancestors") / 2 / step.tokens);
    if (sizes.count("taps")) bound.taps = reinterpret_cast<uint16_t*>(buffer("taps"));
  }
  bound.output = buffer(step.output);
  for (const auto& [name, bytes] : sizes) {
    if (!starts_with(name, kRows)) continue;
    const std::string_view table = manifest.section(name.substr(kRows.size()));
    require(bytes % step.tokens == 0 && bytes / step.tokens <= table.size() / step.context, name);
    bound.rows.push_back({buffer(name), table, bytes / step.tokens});
  }
  const auto find = [&](const std::string& name) {
    if (!starts_with(name, kSection)) return buffer(name);
    const std::string_view section = manifest.section(name.substr(kSection.size()));
    require(sizes.at(name) <= section.size(), name);
    return const_cast<char*>(section.data());  // measure() saw that it is never an output
  };
  for (const Segment& segment : step.segments) {
    BoundMethod& call =
        bound.calls.emplace_back(BoundMethod{&program.method(segment.method), {}, {}});
    for (const std::string& name : segment.inputs) call.inputs.push_back(find(name));
    for (const std::string& name : segment.outputs) call.outputs.push_back(find(name));
    call.prepare();
  }
  return bound;
}

}  // namespace qnn_llama

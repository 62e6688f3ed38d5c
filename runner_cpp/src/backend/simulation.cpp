#include "backend/simulation.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace qnn_llama {
namespace {

thread_local const Simulation* current = nullptr;

class SimulatedMethod final : public Method {
 public:
  SimulatedMethod(const Simulation& simulation, SimulatedCall::Kind kind, int tokens)
      : callback_(simulation.run), kind_(kind), tokens_(tokens) {}

  void add_input(const std::string& name, size_t bytes) {
    input_names_.push_back(name);
    input_bytes.push_back(bytes);
  }

  void add_output(const std::string& name, size_t bytes) {
    output_names_.push_back(name);
    output_bytes.push_back(bytes);
  }

  void run(char* const* inputs, char* const* outputs) override {
    run_rows(tokens_, inputs, outputs);
  }

  void run_rows(int rows, char* const* inputs, char* const* outputs) override {
    std::vector<SimulatedBuffer> buffers;
    for (size_t i = 0; i < input_names_.size(); ++i) {
      buffers.push_back({input_names_[i].c_str(), inputs[i], input_bytes[i]});
    }
    for (size_t i = 0; i < output_names_.size(); ++i) {
      buffers.push_back({output_names_[i].c_str(), outputs[i], output_bytes[i]});
    }
    const char* unfinished = "the simulation was interrupted";
    SimulatedCall call{kind_, tokens_, rows, buffers.size(), buffers.data(), unfinished};
    callback_(&call);
    if (call.error) throw Error(Code::kBackend, call.error);
  }

 private:
  void (*const callback_)(SimulatedCall*);
  const SimulatedCall::Kind kind_;
  const int tokens_;
  std::vector<std::string> input_names_, output_names_;
};

// The size of each buffer that the engine can fill for this step.
std::map<std::string, size_t> engine_inputs(const Step& step, const Manifest& manifest) {
  const size_t tokens = step.tokens;
  std::map<std::string, size_t> sizes = {
      {"ids", tokens * sizeof(int32_t)},
      {"mask", tokens * (step.slots + tokens) * sizeof(uint16_t)}};
  for (const CacheEntry& entry : manifest.cache)
    sizes[entry.name] = entry.slot_bytes() * step.slots;
  for (const RecurrentLayer& layer : manifest.recurrent) {
    sizes[layer.state] = 2 * layer.state_size();
    sizes[layer.window] = 2 * layer.window_size();
  }
  for (const Factor& factor : manifest.factors) sizes[factor.name] = factor.bytes;
  int positions = 0;  // a table has a row for each
  for (const Step& other : manifest.steps) positions = std::max(positions, other.context);
  for (const auto& [name, table] : manifest.sections) {
    sizes[cat("rows:", name)] = tokens * (table.size() / positions);
  }
  return sizes;
}

class SimulatedProgram final : public Program {
 public:
  SimulatedProgram(Manifest& manifest, const Simulation& simulation) {
    for (Step& step : manifest.steps) {
      step.whole_state = false;
      step.segments = {add_step(step, manifest, simulation)};
      step.finish = 0;
    }
    if (auto& opening = manifest.opening) {
      opening->segments = {add_step(*opening, manifest, simulation)};
    }
    for (const Head& head : manifest.heads) add_head(head, manifest, simulation);
  }

  Method& method(const std::string& name) override { return methods_.at(name); }
  Allocator& allocator() override { return heap_; }

 private:
  Segment add_step(const Step& step, const Manifest& manifest, const Simulation& simulation) {
    const auto kind = step.slots == 0 ? SimulatedCall::kOpening : SimulatedCall::kStep;
    SimulatedMethod method(simulation, kind, step.tokens);
    Segment whole{cat("simulated_", methods_.size()), {}, {}};
    std::map<std::string, size_t> unread = engine_inputs(step, manifest);
    for (const Segment& segment : step.segments) {
      for (const std::string& name : segment.inputs) {
        if (const auto input = unread.extract(name)) {
          whole.inputs.push_back(name);
          method.add_input(name, input.mapped());
        }
      }
    }
    for (const CacheEntry& entry : manifest.cache) {
      whole.outputs.push_back(entry.update);
      method.add_output(entry.update, entry.slot_bytes() * step.tokens);
    }
    for (const RecurrentLayer& layer : manifest.recurrent) {
      whole.outputs.insert(whole.outputs.end(), {layer.update, layer.window_update});
      method.add_output(layer.update, 2 * layer.update_size(step));
      method.add_output(layer.window_update, 2 * layer.channels() * step.tokens);
    }
    whole.outputs.push_back(step.output);
    method.add_output("output", step.tokens * sizeof(uint16_t) * simulation.hidden);
    methods_.emplace(whole.method, method);
    return whole;
  }

  void add_head(const Head& head, const Manifest& manifest, const Simulation& simulation) {
    SimulatedMethod method(simulation, SimulatedCall::kHead, head.tokens);
    const size_t column = head.tokens * sizeof(uint16_t);
    method.add_input("hidden", column * simulation.hidden);
    method.add_output("logits", column * manifest.logits.size);
    if (manifest.rescoring) method.add_output("query", column * manifest.rescoring->width);
    methods_.emplace(head.method, method);
  }

  std::map<std::string, SimulatedMethod> methods_;
  HeapAllocator heap_;
};

}  // namespace

bool simulating() { return current; }

std::shared_ptr<Program> open_simulation(Model& model) {
  if (model.container.identity != current->identity) {
    throw Error(Code::kInvalidArgument, cat(model.path, " is not the file that is simulated"),
                "name one file, and leave it as it is while it loads");
  }
  return std::make_shared<SimulatedProgram>(model.manifest, *current);
}

}  // namespace qnn_llama

void qnn_llama_private_simulate(const qnn_llama::Simulation* simulation) {
  qnn_llama::current = simulation;
}

#include "backend/simulation.h"

#include <map>

#include "base/error.h"

namespace qnn_llama {
namespace {

thread_local const Simulation* current = nullptr;

class SimulatedMethod final : public Method {
 public:
  SimulatedMethod(const Simulation& simulation, SimulatedCall::Kind kind, int tokens)
      : callback_(simulation.run), kind_(kind), tokens_(tokens) {}

  void run(char* const* inputs, char* const* outputs) override {
    run_rows(tokens_, inputs, outputs);
  }

  void run_rows(int rows, char* const* inputs, char* const* outputs) override {
    std::vector<char*> buffers(inputs, inputs + input_bytes.size());
    buffers.insert(buffers.end(), outputs, outputs + output_bytes.size());
    std::vector<size_t> bytes = input_bytes;
    bytes.insert(bytes.end(), output_bytes.begin(), output_bytes.end());
    const char* unfinished = "the simulation was interrupted";
    SimulatedCall call{kind_,          tokens_,      rows,      bytes.size(),
                       buffers.data(), bytes.data(), unfinished};
    callback_(&call);
    if (call.error) throw Error(Code::kBackend, call.error);
  }

 private:
  void (*const callback_)(SimulatedCall*);
  const SimulatedCall::Kind kind_;
  const int tokens_;
};

class SimulatedProgram final : public Program {
 public:
  SimulatedProgram(Manifest& manifest, const Simulation& simulation) {
    for (Step& step : manifest.steps) step.segments = {add_step(step, manifest, simulation)};
    if (auto& opening = manifest.opening) {
      opening->segments = {add_step(*opening, manifest, simulation)};
    }
    for (const Head& head : manifest.heads) add_head(head, manifest, simulation);
  }

  Method& method(const std::string& name) override { return methods_.at(name); }
  Allocator& allocator() override { return heap_; }

 private:
  Segment add_step(const Step& step, const Manifest& manifest, const Simulation& simulation) {
    const bool opens = step.slots == 0;
    SimulatedMethod method(simulation, opens ? SimulatedCall::kOpening : SimulatedCall::kStep,
                           step.tokens);
    const size_t tokens = step.tokens, column = tokens * sizeof(uint16_t);
    const size_t rope = column * simulation.head_dim;
    Segment whole{cat("simulated_", methods_.size()), {"ids", "rows:cos", "rows:sin"}, {}};
    method.input_bytes = {tokens * sizeof(int32_t), rope, rope};
    if (!opens) {
      whole.inputs.push_back("mask");
      method.input_bytes.push_back(column * (step.slots + tokens));
      for (const CacheEntry& entry : manifest.cache) {
        whole.inputs.push_back(entry.name);
        method.input_bytes.push_back(entry.slot_bytes() * step.slots);
      }
    }
    for (const CacheEntry& entry : manifest.cache) {
      whole.outputs.push_back(entry.update);
      method.output_bytes.push_back(entry.slot_bytes() * tokens);
    }
    whole.outputs.push_back(step.output);
    method.output_bytes.push_back(column * simulation.hidden);
    methods_.emplace(whole.method, method);
    return whole;
  }

  void add_head(const Head& head, const Manifest& manifest, const Simulation& simulation) {
    SimulatedMethod method(simulation, SimulatedCall::kHead, head.tokens);
    const size_t column = head.tokens * sizeof(uint16_t);
    method.input_bytes = {column * simulation.hidden};
    method.output_bytes = {column * manifest.logits.size};
    if (manifest.rescoring) method.output_bytes.push_back(column * manifest.rescoring->width);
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

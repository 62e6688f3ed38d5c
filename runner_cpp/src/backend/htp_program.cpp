#include "backend/htp_program.h"

#include <algorithm>
#include <deque>
#include <map>

#include "backend/cpu_methods.h"
#include "backend/embedding.h"
#include "backend/htp_binary.h"
#include "backend/power.h"
#include "backend/process.h"
#include "backend/qnn_log.h"
#include "base/bytes.h"
#include "base/error.h"

namespace qnn_llama {
namespace {

// Its inputs are the table, a scale for each row, and the ids.
class Embedding final : public Method {
 public:
  explicit Embedding(const EmbeddingMethod& op) : op_(op) {
    input_bytes = {op.rows * op.width * op.element_bytes, op.rows * sizeof(float),
                   op.tokens * sizeof(int32_t)};
    output_bytes = {op.tokens * op.width * sizeof(uint16_t)};
  }

  void run(char* const* inputs, char* const* outputs) override {
    const auto requantize =
        op_.element_bytes == 1 ? requantize_row<int8_t> : requantize_row<int16_t>;
    for (size_t i = 0; i < op_.tokens; ++i) {
      const size_t id = load<uint32_t>(inputs[2] + i * sizeof(int32_t));
      if (id >= op_.rows) throw Error(Code::kBadFile, cat("the embedding has no row ", id));
      requantize(inputs[0] + id * op_.width * op_.element_bytes, op_.width,
                 load<float>(inputs[1] + id * sizeof(float)), op_.scale, op_.zero_point,
                 reinterpret_cast<uint16_t*>(outputs[0]) + i * op_.width);
    }
  }

 private:
  const EmbeddingMethod op_;
};

// The methods that the manifest names.
Methods used_methods(const Model& model) {
  Methods all, used;
  try {
    all = read_methods(model.container.body);
  } catch (const Error& error) {
    throw_damaged(model.path, error.cause());
  }
  const auto use = [&](const std::string& name) {
    if (!all.count(name)) throw_damaged(model.path, cat("cannot load ", name, ": no such method"));
    used[name] = all[name];
  };
  const auto use_step = [&](const Step& step) {
    for (const Segment& segment : step.segments) use(segment.method);
  };
  for (const Step& step : model.manifest.steps) use_step(step);
  if (model.manifest.opening) use_step(*model.manifest.opening);
  for (const Head& head : model.manifest.heads) use(head.method);
  return used;
}

// What the sessions on one model share. It is made and destroyed under lock_backend().
class LoadedModel {
 public:
  LoadedModel(const Model& model, std::shared_ptr<Npu> npu)
      : npu_(std::move(npu)), memory_(npu_->htp) {
    std::map<std::string, CpuMethod> on_cpu;
    std::map<const char*, Binary> binaries;  // by their place in the file
    for (const auto& [name, method] : used_methods(model)) {
      if (const auto* graph = std::get_if<GraphMethod>(&method)) {
        Binary& binary = binaries[graph->binary.data()];
        binary.bytes = graph->binary;
        binary.graphs.push_back(name);
      } else if (const auto* embedding = std::get_if<EmbeddingMethod>(&method)) {
        methods_[name] = std::make_unique<Embedding>(*embedding);
      } else {
        on_cpu[name] = std::get<CpuMethod>(method);
      }
    }
    if (!on_cpu.empty()) methods_.merge(load_cpu_methods(model.container.body, on_cpu));
    load(binaries, model.file);
  }

  Method& method(const std::string& name) { return *methods_.at(name); }
  SharedMemory& memory() { return memory_; }

 private:
  struct Binary {
    std::string_view bytes;
    std::vector<std::string> graphs;
  };

  // They unload from the last, since the first holds the spill-fill buffer of all.
  struct Binaries : std::deque<HtpBinary> {
    ~Binaries() {
      while (!empty()) pop_back();
    }
  };

  void load(const std::map<const char*, Binary>& binaries, const MappedFile& file) {
    SpillFill group;
    for (const auto& [start, binary] : binaries) {
      binaries_.emplace_back(*npu_, AlignedBytes(binary.bytes).view(), binary.graphs[0]);
      // The emulator refuses groups.
      if (!kEmulated) group.bytes = std::max(group.bytes, binaries_.back().spill_fill_bytes());
    }
    auto next = binaries_.begin();
    for (const auto& [start, binary] : binaries) {
      HtpBinary& loaded = *next++;
      loaded.load(AlignedBytes(binary.bytes).view(), group);
      file.release_pages();  // QNN has its own copy now
      for (const std::string& name : binary.graphs) methods_[name] = loaded.graph(name, memory_);
    }
  }

  const std::shared_ptr<Npu> npu_;
  Binaries binaries_;
  SharedMemory memory_;
  LoadedMethods methods_;
};

std::shared_ptr<LoadedModel> shared_model(const Model& model, const std::shared_ptr<Npu>& npu) {
  static auto& open = *new std::map<uint64_t, std::weak_ptr<LoadedModel>>;
  for (auto entry = open.begin(); entry != open.end();) {
    entry = entry->second.expired() ? open.erase(entry) : std::next(entry);
  }
  std::weak_ptr<LoadedModel>& shared = open[model.container.identity];
  std::shared_ptr<LoadedModel> loaded = shared.lock();
  if (!loaded) shared = loaded = std::make_shared<LoadedModel>(model, npu);
  return loaded;
}

class HtpProgram final : public Program {
 public:
  HtpProgram(const Model& model, const qnn_llama_options& options) {
    const PerformanceMode& mode = PerformanceMode::named(options.performance_mode);
    const auto lock = lock_backend();
    qnn_log::clear();
    // ExecuTorch's delegate votes before it loads, which also makes the loading faster.
    const std::shared_ptr<Npu> npu = Npu::open(model, options.verbose);
    auto vote = std::make_unique<PowerVote>(npu->htp, mode);
    model_ = shared_model(model, npu);
    vote_ = std::move(vote);
    QnnUse::let_forks_exit();
  }

  ~HtpProgram() override {
    const auto lock = lock_backend();
    vote_.reset();
    model_.reset();
  }

  Method& method(const std::string& name) override { return model_->method(name); }
  Allocator& allocator() override { return model_->memory(); }
  std::string note() const override { return vote_->note(); }

 private:
  const QnnUse use_;
  std::shared_ptr<LoadedModel> model_;
  std::unique_ptr<PowerVote> vote_;
};

}  // namespace

std::shared_ptr<Program> open_program(const Model& model, const qnn_llama_options& options) {
  return std::make_shared<HtpProgram>(model, options);
}

}  // namespace qnn_llama

#include "backend/htp_program.h"

#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/runtime.h>

#include <deque>
#include <map>
#include <optional>

#include "backend/captured_output.h"
#include "backend/delegate_lock.h"
#include "backend/qnn_libraries.h"
#include "backend/segment_loader.h"
#include "backend/shared_allocator.h"
#include "base/error.h"

namespace qnn_llama {
namespace {

namespace et = executorch::runtime;
using executorch::aten::Tensor;
using executorch::aten::TensorImpl;
using executorch::extension::MallocMemoryAllocator;

#if defined(__ANDROID__)
using DeviceAllocator = SharedAllocator;
#else
using DeviceAllocator = HeapAllocator;
#endif

// In the order of the delegate's QnnExecuTorchHtpPerformanceMode.
constexpr const char* kPerformanceModes[] = {"default",
                                             "sustained-high-performance",
                                             "burst",
                                             "high-performance",
                                             "power-saver",
                                             "low-power-saver",
                                             "high-power-saver",
                                             "low-balanced",
                                             "balanced"};

void check(et::Error error, const char* action, const std::string& name) {
  if (error == et::Error::Ok) return;
  throw Error(
      Code::kBackend,
      cat("cannot ", action, " ", name, " (ExecuTorch error 0x", std::hex, int(error), ")"),
      error == et::Error::OperatorMissing
          ? "link that op's CPU kernel into the runner, or give the op a rule and export again"
          : "check that the file was made for this chip; --verbose shows QNN's own log");
}

template <typename T>
T take(et::Result<T> result, const std::string& name) {
  check(result.error(), "load", name);
  return std::move(*result);
}

int performance_mode(const std::string& name) {
  std::string choices;
  for (int mode = 0; mode < int(std::size(kPerformanceModes)); ++mode) {
    if (name == kPerformanceModes[mode]) return mode;
    choices += cat(mode ? ", " : "", kPerformanceModes[mode]);
  }
  throw Error(Code::kInvalidArgument, cat("there is no performance mode '", name, "'"),
              "choose one of " + choices);
}

void configure_delegate(const qnn_llama_options& options) {
  constexpr int kLogErrors = 1, kLogInfo = 3;
  et::BackendOptions<2> settings;
  settings.set_option("qnn_runtime_log_level", options.verbose ? kLogInfo : kLogErrors);
  if (const char* mode = options.performance_mode) {
    settings.set_option("qnn_runtime_htp_performance_mode", performance_mode(mode));
  }
  check(et::set_option("QnnBackend", settings.view()), "configure", "the QNN delegate");
}

// A method whose inputs and outputs are the caller's buffers.
class HtpMethod final : public Method {
 public:
  HtpMethod(const et::Program& program, const std::string& name) : name_(name) {
    const et::MethodMeta meta = take(program.method_meta(name.c_str()), name);
    for (size_t i = 0; i < meta.num_inputs(); ++i) {
      const et::TensorInfo info = take(meta.input_tensor_meta(i), name);
      input_bytes.push_back(info.nbytes());
      // A static tensor never writes to its sizes.
      inputs_.emplace_back(info.scalar_type(), info.sizes().size(),
                           const_cast<int32_t*>(info.sizes().data()), nullptr,
                           const_cast<uint8_t*>(info.dim_order().data()));
    }
    for (size_t i = 0; i < meta.num_outputs(); ++i) {
      output_bytes.push_back(take(meta.output_tensor_meta(i), name).nbytes());
    }
    for (size_t i = 0; i < meta.num_memory_planned_buffers(); ++i) {
      auto& buffer = scratch_.emplace_back(take(meta.memory_planned_buffer_size(i), name));
      spans_.emplace_back(buffer.data(), buffer.size());
    }
    planned_.emplace(et::Span<et::Span<uint8_t>>(spans_.data(), spans_.size()));
    memory_.emplace(&permanent_, &*planned_, &temporary_);
    method_.emplace(take(program.load_method(name.c_str(), &*memory_), name));
  }

  void run(char* const* inputs, char* const* outputs) override {
    const auto lock = lock_delegate();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      inputs_[i].set_data(inputs[i]);
      check(method_->set_input(Tensor(&inputs_[i]), i), "give an input to", name_);
    }
    for (size_t i = 0; i < output_bytes.size(); ++i) {
      check(method_->set_output_data_ptr(outputs[i], output_bytes[i], i), "give an output to",
            name_);
    }
    check(method_->execute(), "run", name_);
  }

 private:
  const std::string name_;
  std::deque<TensorImpl> inputs_;
  std::deque<std::vector<uint8_t>> scratch_;
  std::vector<et::Span<uint8_t>> spans_;
  MallocMemoryAllocator permanent_, temporary_;
  std::optional<et::HierarchicalAllocator> planned_;
  std::optional<et::MemoryManager> memory_;
  std::optional<et::Method> method_;
};

class HtpProgram final : public Program {
 public:
  explicit HtpProgram(const Model& model)
      : loader_(model.file.descriptor(), model.container.body.size()),
        program_(take(et::Program::load(&loader_), model.path)) {
    const auto load = [&](const std::string& name) { methods_.try_emplace(name, program_, name); };
    for (const Step& step : model.manifest.steps) {
      for (const Segment& segment : step.segments) load(segment.method);
    }
    for (const Head& head : model.manifest.heads) load(head.method);
  }

  Method& method(const std::string& name) override { return methods_.at(name); }
  Allocator& allocator() override { return allocator_; }

 private:
  DeviceAllocator allocator_;  // first, so that its blocks outlive the graphs
  SegmentLoader loader_;
  et::Program program_;
  std::map<std::string, HtpMethod> methods_;
};

HtpProgram* load_program(const Model& model, bool verbose) {
  const CapturedOutput log(!verbose);
  try {
    load_qnn(model.manifest.target, model.path);
    return new HtpProgram(model);
  } catch (const Error& error) {
    throw Error(error.code(), error.cause() + log.errors(), error.fix());
  }
}

}  // namespace

std::shared_ptr<Program> open_program(const Model& model, const qnn_llama_options& options) {
  static std::map<uint64_t, std::weak_ptr<Program>> open;
  const auto lock = lock_delegate();
  et::runtime_init();
  configure_delegate(options);
  std::weak_ptr<Program>& shared = open[model.container.identity];
  if (auto program = shared.lock()) return program;

  const auto unload = [verbose = options.verbose](Program* program) {
    const auto lock = lock_delegate();
    const CapturedOutput log(!verbose);
    delete program;
  };
  const std::shared_ptr<Program> program(load_program(model, options.verbose), unload);
  shared = program;
  return program;
}

}  // namespace qnn_llama

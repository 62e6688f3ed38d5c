#include "backend/npu.h"

#include <filesystem>
#include <sstream>

#include "backend/qnn_log.h"
#include "base/error.h"
#include "base/os.h"

namespace qnn_llama {
namespace {

constexpr char kNamedLibraries[] = "QNN_LLAMA_OP_PACKAGES";

// A file may come from anyone, so it only chooses, by file name, among the libraries that the user
// has named. A device finds a library by its bare name.
std::string named_library(const std::string& recorded, const OpPackage& package,
                          const Model& model) {
  const std::string name = file_name(recorded);
  std::istringstream named(os::variable(kNamedLibraries));
  for (std::string path; std::getline(named, path, ':');) {
    if (name.empty() || file_name(path) != name) continue;
    return is_emulated() ? std::filesystem::absolute(os::native_path(path)).u8string() : name;
  }
  throw Error(
      Code::kInvalidArgument,
      cat(model.path, " needs the library ", name, " of the op package ", package.name,
          ", and a file alone may run no code"),
      cat("if you trust that library as you would a program, add its path to ", kNamedLibraries));
}

}  // namespace

std::shared_ptr<Npu> Npu::open(const Model& model, bool verbose) {
  static auto& shared = *new std::weak_ptr<Npu>;
  const Qnn qnn = load_qnn(model.manifest.target, model.path);
  std::shared_ptr<Npu> npu = shared.lock();
  if (!npu) shared = npu = std::shared_ptr<Npu>(new Npu(qnn, model.manifest.target.htp, verbose));
  npu->register_op_packages(model);
  return npu;
}

// In the order of ExecuTorch's delegate. That also tells the device which SoC it is, but the layout
// of that option has changed between releases of QNN, and a real device knows its own.
Npu::Npu(const Qnn& qnn, int htp_version, bool verbose)
    : htp(qnn.htp), system(qnn.system), build_id(qnn.build_id), clocks_(htp, htp_version) {
  qnn::Handle handle = nullptr;
  check_qnn(qnn_log::create(htp, verbose, &handle), "start", "QNN's log");
  log_ = {handle, htp.log_free};
  check_qnn(htp.backend_create(log_.get(), nullptr, &handle), "start", "QNN's HTP backend");
  backend_ = {handle, htp.backend_free};
  check_qnn(htp.device_create(log_.get(), nullptr, &handle), "open", "the NPU");
  device_ = {handle, htp.device_free};
}

void Npu::register_op_packages(const Model& model) {
  for (const OpPackage& package : model.manifest.target.op_packages) {
    const auto add = [&](const std::string& recorded, const char* processor) {
      if (recorded.empty()) return;
      const std::string library = named_library(recorded, package, model);
      if (op_libraries_.count(library)) return;
      const qnn::Status status = htp.backend_register_op_package(
          backend(), library.c_str(), package.interface.c_str(), processor);
      if (is_crash(status)) check_qnn(status, "register op package", package.name);
      if (status != 0) {
        throw Error(Code::kBackend,
                    cat("failed to register op package ", package.name, " from ", library,
                        qnn_log::explain(status)),
                    cat(is_emulated() ? "name that library" : "put that library beside the runner",
                        ", built for this version of QNN"));
      }
      op_libraries_.insert(library);
    };
    if (is_emulated()) {
      add(package.host_library, "CPU");
    } else {
      add(package.cpu_library, "CPU");
      add(package.htp_library, "HTP");
    }
  }
}

}  // namespace qnn_llama

#include "backend/qnn_libraries.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"

// Any function of the delegate shows where ExecuTorch is installed.
extern "C" void QnnExecuTorchFreeCustomMem(void* block);

namespace qnn_llama {
namespace {

constexpr char kHtp[] = "libQnnHtp.so", kSystem[] = "libQnnSystem.so";

#if defined(__ANDROID__)
constexpr char kSdkFolder[] = "/lib/aarch64-android/";
#elif defined(__aarch64__)
constexpr char kSdkFolder[] = "/lib/aarch64-oe-linux-gcc11.2/";
#else
constexpr char kSdkFolder[] = "/lib/x86_64-linux-clang/";
#endif

// The start of QNN's QnnInterface_t, whose header comes only with the SDK.
struct Provider {
  uint32_t backend_id;
  const char* name;
  uint32_t api_versions[6];
  void* other_functions[4];
  uint64_t (*get_build_id)(const char** id);
};

using GetProviders = uint64_t (*)(const Provider*** providers, uint32_t* count);
using Version = std::array<int, 3>;

// Of the library that holds `address`, with its slash.
std::string folder_of(const void* address) {
  Dl_info info;
  const std::string path = dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

// Empty for the library path.
std::string find_folder() {
  if (const char* root = std::getenv("QNN_SDK_ROOT"); root && *root) return cat(root, kSdkFolder);
  const std::string delegate = folder_of(reinterpret_cast<void*>(&QnnExecuTorchFreeCustomMem));
  for (const std::string& folder : {folder_of(kHtp), delegate + "../../onnxruntime_qnn/"}) {
    if (access((folder + kHtp).c_str(), R_OK) == 0) return folder;
  }
  return "";
}

void* open_library(const std::string& path) {
  if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
  const char* root = std::getenv("QNN_SDK_ROOT");
  throw Error(Code::kBackend, cat("cannot load QNN's libraries: ", dlerror()),
              root && *root ? "point QNN_SDK_ROOT at a QNN SDK, or unset it"
              : kEmulated   ? "pip install onnxruntime-qnn==2.5.0, or set QNN_SDK_ROOT"
                            : "put them beside the runner, as `python -m llm.deploy` does");
}

// Reads "2.49.40" and "v2.49.40.260810104044".
Version parse_version(const char* text) {
  Version version{};
  std::sscanf(text + (*text == 'v'), "%5d.%5d.%5d", &version[0], &version[1], &version[2]);
  return version;
}

void check_version(GetProviders get_providers, const Target& target, const std::string& name) {
  const Provider** providers = nullptr;
  uint32_t count = 0;
  const char* id = nullptr;
  if (!get_providers || get_providers(&providers, &count) != 0 || count == 0 ||
      providers[0]->get_build_id(&id) != 0) {
    throw Error(Code::kBackend, cat(kHtp, " does not offer QNN's interface"),
                "replace it by Qualcomm's own");
  }
  if (parse_version(id) >= parse_version(target.qnn_version.c_str())) return;
  throw Error(Code::kIncompatible,
              cat(name, " was compiled by QNN ", target.qnn_version, ", and the QNN in ",
                  folder_of(reinterpret_cast<void*>(get_providers)), " is older: ", id),
              cat("use the libraries of QNN ", target.qnn_version, " or newer"));
}

}  // namespace

void load_qnn(const Target& target, const std::string& name) {
  if (kEmulated && !target.emulator) {
    throw Error(
        Code::kIncompatible,
        cat(name, " is a device build for ", target.soc, ", which the emulator cannot load"),
        "run it on the device with `python -m llm.deploy`, or export with --emulator");
  }
  const std::string folder = find_folder();
  void* htp = open_library(folder + kHtp);
  open_library(folder + kSystem);
  const auto get_providers =
      reinterpret_cast<GetProviders>(dlsym(htp, "QnnInterface_getProviders"));
  check_version(get_providers, target, name);
  if (kEmulated) return;
  // QNN opens its stub by bare name too, and the DSP looks for the skel on a path of its own. If
  // either is missing, QNN says so when the graphs load.
  const std::string home = folder_of(reinterpret_cast<void*>(get_providers));
  dlopen(cat(home, "libQnnHtpV", target.htp, "Stub.so").c_str(), RTLD_NOW);
  setenv("ADSP_LIBRARY_PATH", home.c_str(), /*overwrite=*/0);
}

}  // namespace qnn_llama

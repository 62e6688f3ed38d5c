// Stands in for a device's libQnnHtp.so. Graphs run on the real emulator, in the x86 process that
// the command in STAND_IN_EMULATOR starts (emulator.py). What the emulator lacks is kept here and
// in htp/, by the rules of QNN's documentation: the skel, registered memory, spill-fill groups,
// votes, crashes and the handles' lifetimes.
#include <glob.h>

#include <sstream>

#include "htp/graphs.h"
#include "htp/power.h"

namespace {

Status create(bool& exists, Handle* handle) {
  require(!exists, "a process has one log, backend and device");
  exists = true;
  *handle = &exists;
  return 0;
}

Status release(const char* name, bool& exists, Handle handle) {
  require(exists && handle == &exists, "only a live handle is freed");
  exists = false;
  return fails(name) ? kFailed : 0;
}

Status log_create(decltype(state.callback) callback, uint32_t level, Handle* log) {
  CALL("logCreate", level);
  state.callback = callback;
  return create(state.log, log);
}

Status log_free(Handle log) {
  require(!state.backend, "the log outlives the backend");
  return release("logFree", state.log, log);
}

Status backend_create(Handle log, const void* options, Handle* backend) {
  require(log == &state.log && !options, "the backend gets the log, and no options");
  CALL("backendCreate");
  return create(state.backend, backend);
}

Status backend_free(Handle backend) {
  require(!state.device, "the backend outlives the device");
  state.op_libraries.clear();
  return release("backendFree", state.backend, backend);
}

Status build_id(const char** id) {
  CALL("backendGetBuildId");
  *id = own_build_id();
  return 0;
}

Status register_op_package(Handle backend, const char* library, const char* entry,
                           const char* processor) {
  require(state.backend && backend == &state.backend, "a package goes to a live backend");
  for (const std::string& known : state.op_libraries) {
    require(known != library, "a package is registered once");
  }
  CALL("backendRegisterOpPackage");
  fails((std::string("op_package ") + library + " " + entry + " " + processor).c_str());
  state.op_libraries.push_back(library);
  return 0;
}

// As FastRPC looks for it. The log gets both paths, and the folder.
bool finds_skel() {
  for (const char* name : {"DSP_LIBRARY_PATH", "ADSP_LIBRARY_PATH"}) {
    if (const char* path = std::getenv(name)) fails((std::string("dsp_path ") + path).c_str());
  }
  const char* path = std::getenv("DSP_LIBRARY_PATH");
  if (!path) path = std::getenv("ADSP_LIBRARY_PATH");
  std::istringstream folders(path ? path : "");
  for (std::string folder; std::getline(folders, folder, ';');) {
    glob_t found;
    if (glob((folder + "/libQnnHtpV*Skel.so").c_str(), 0, nullptr, &found) != 0) continue;
    globfree(&found);
    return !fails(("skel " + folder).c_str());
  }
  return false;
}

Status device_create(Handle log, const void* options, Handle* device) {
  require(state.backend && log == &state.log && !options, "the device follows the backend");
  CALL("deviceCreate");
  if (!finds_skel()) return logged_failure("<E> Failed to load skel\n");
  return create(state.device, device);
}

Status device_free(Handle device) {
  require(state.binaries.empty() && state.voters.empty(), "the device outlives binaries and votes");
  return release("deviceFree", state.device, device);
}

}  // namespace

EXPORTED Status QnnInterface_getProviders(const void*** providers, uint32_t* count) {
  CALL("getProviders");
  static struct {
    uint32_t backend = 6;
    const char* name = "stand-in";
    uint32_t versions[6] = {2, 38, 0, 5, 49, 0};
    void* calls[71] = {};
  } table;
  const auto set = [](int index, auto* call) {
    table.calls[index] = reinterpret_cast<void*>(call);
  };
  set(1, backend_create);
  set(4, build_id);
  set(5, register_op_package);
  set(8, backend_free);
  set(13, load);
  set(14, unload);
  set(20, retrieve);
  set(21, execute);
  set(25, log_create);
  set(27, log_free);
  set(35, register_memory);
  set(36, deregister_memory);
  set(39, get_infrastructure);
  set(40, device_create);
  set(43, device_free);
  if (fails("version_of_QnnInterface_t")) table.versions[0] = 77;
  static const void* list[] = {&table};
  *providers = list;
  *count = 1;
  return 0;
}

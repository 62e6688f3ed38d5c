// Stands in for a device's libQnnHtp.so. Graphs run on the real emulator, in the x86 process that
// the command in STAND_IN_EMULATOR starts (emulator.py). What the emulator refuses is kept here, by
// the rules of QNN's documentation: registered memory, spill-fill groups and the handles'
// lifetimes.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdarg>
#include <list>
#include <string>
#include <vector>

#include "stand_in.h"

namespace {

using Status = uint64_t;
using Handle = void*;
constexpr Status kFailed = 0xABC0000 + 1002;  // the high bits are no part of the code

struct Binary {
  uint64_t number;
  const Binary* group;  // its first member
  uint64_t group_bytes;
  std::list<std::string> graphs;
};

struct Memory {
  const Binary* binary;
  int descriptor;
  uint64_t block_bytes, offset;
  uint32_t type;
  std::string shape;
  char* block;
};

struct State {
  ~State() { require(!log && !backend && !device && voters.empty(), "all handles are freed"); }

  bool log = false, backend = false, device = false;
  void (*callback)(const char*, uint32_t, uint64_t, va_list) = nullptr;
  std::list<Binary> binaries;
  std::list<Memory> memories;
  std::list<uint32_t> voters;
  uint32_t last_voter = 0;
  std::vector<std::string> op_libraries;
  int emulator = -1;
} state;

template <typename T>
T* find(std::list<T>& all, const void* handle) {
  for (T& item : all) {
    if (&item == handle) return &item;
  }
  return nullptr;
}

Status logged_failure(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (state.log) state.callback(format, 1, 0, arguments);
  va_end(arguments);
  return kFailed;
}

#define CALL(name, ...) \
  if (fails(name, ##__VA_ARGS__)) return logged_failure("<E> planted fault in %s\n", name)

// Each part of a message is its size and its bytes.
void put(const void* data, uint64_t bytes) {
  if (state.emulator < 0) {
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "there is a socket");
    if (fork() == 0) {
      dup2(ends[1], STDIN_FILENO);
      dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
      unsetenv("LD_LIBRARY_PATH");
      _exit(execl("/bin/sh", "sh", "-c", std::getenv("STAND_IN_EMULATOR"), nullptr));
    }
    close(ends[1]);
    state.emulator = ends[0];
  }
  require(write(state.emulator, &bytes, 8) == 8, "the emulator listens");
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t count =
        write(state.emulator, static_cast<const char*>(data) + done, bytes - done);
    require(count > 0, "the emulator listens");
    done += count;
  }
}

void put(const char* text) { put(text, std::strlen(text)); }
void put(uint64_t number) { put(&number, 8); }

void get(void* data, uint64_t bytes) {
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t count = read(state.emulator, static_cast<char*>(data) + done, bytes - done);
    require(count > 0, "the emulator takes the call");
    done += count;
  }
}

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
  *id = BUILD_ID;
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

Status device_create(Handle log, const void* options, Handle* device) {
  require(state.backend && log == &state.log && !options, "the device follows the backend");
  CALL("deviceCreate");
  return create(state.device, device);
}

Status device_free(Handle device) {
  require(state.binaries.empty() && state.voters.empty(), "the device outlives binaries and votes");
  return release("deviceFree", state.device, device);
}

Status create_voter(uint32_t device, uint32_t core, uint32_t* voter) {
  require(state.device, "votes need the device");
  CALL("createPowerConfigId", device, core);
  state.voters.push_back(*voter = ++state.last_voter);
  return 0;
}

void require_voter(uint32_t voter) {
  bool known = false;
  for (const uint32_t other : state.voters) known |= other == voter;
  require(known, "only a live voter is used");
}

Status destroy_voter(uint32_t voter) {
  require_voter(voter);
  state.voters.remove(voter);
  CALL("destroyPowerConfigId");
  return 0;
}

Status vote(uint32_t voter, const void* const* options) {
  require_voter(voter);
  CALL("setPowerConfig");
  for (; *options; ++options) {
    const auto word = [&](int index) { return at<uint32_t>(*options, 4 * index); };
    require(word(0) >= 1 && word(0) <= 3, "a power option is a known one");
    if (word(0) > 1) {
      fails(word(0) == 2 ? "rpc_latency" : "rpc_polling", word(1));
      continue;
    }
    require(word(1) == voter, "a vote names its voter");
    require(word(2) == 1 && word(5) == 1 && word(7) == 0 && word(9) == 1 && word(13) == 1,
            "a vote sets scaling, latency, bus and core, and leaves sleep alone");
    for (const int index : {11, 12, 14, 15, 16}) require(word(index) == word(10), "one voltage");
    fails("clocks", word(3), word(4), word(6), word(10));
  }
  return 0;
}

Status get_infrastructure(const void** calls) {
  static const void* table[] = {nullptr, reinterpret_cast<void*>(create_voter),
                                reinterpret_cast<void*>(destroy_voter),
                                reinterpret_cast<void*>(vote), nullptr};
  CALL("deviceGetInfrastructure");
  *calls = table;
  return 0;
}

Status load(Handle backend, Handle device, const void* const* options, const void* data,
            uint64_t bytes, Handle* loaded, Handle) {
  require(state.device && backend == &state.backend && device == &state.device, "a live device");
  require(reinterpret_cast<uintptr_t>(data) % 8 == 0, "a binary is aligned");
  const void* group = options && options[0] ? at<const void*>(options[0], 8) : nullptr;
  require(
      !group || (at<uint32_t>(options[0], 0) == 0 && at<uint32_t>(group, 0) == 2 && !options[1]),
      "the one option is the spill-fill group");
  const Handle first = group ? at<Handle>(group, 8) : nullptr;
  const Binary* leader = find(state.binaries, first);
  require(!first || (leader && leader->group == leader),
          "a group is joined by its live first member");
  const uint64_t room = leader ? leader->group_bytes : group ? at<uint64_t>(group, 16) : 0;
  CALL("contextCreateFromBinary", first != nullptr, room);

  uint64_t answer[2];  // its number, and the spill-fill bytes that it needs
  put("load");
  put(data, bytes);
  get(answer, sizeof answer);
  require(!group || answer[1] <= room,
          "the group's buffer, which its first member fixes, suffices");
  Binary& binary = state.binaries.emplace_back(Binary{answer[0], leader, room, {}});
  if (group && !leader) binary.group = &binary;
  *loaded = &binary;
  return 0;
}

Status unload(Handle loaded, Handle) {
  const Binary* binary = find(state.binaries, loaded);
  require(binary, "only a live binary is freed");
  for (const Memory& memory : state.memories) {
    require(memory.binary != binary, "memory is deregistered before its binary is freed");
  }
  for (const Binary& other : state.binaries) {
    require(&other == binary || other.group != binary, "a group's first member is freed last");
  }
  put("free");
  put(binary->number);
  state.binaries.remove_if([&](const Binary& other) { return &other == binary; });
  CALL("contextFree");
  return 0;
}

Status retrieve(Handle loaded, const char* name, Handle* graph) {
  Binary* binary = find(state.binaries, loaded);
  require(binary, "a graph comes from a live binary");
  CALL("graphRetrieve");
  *graph = &binary->graphs.emplace_back(name);
  return 0;
}

uint64_t tensor_bytes(uint32_t type, std::string_view shape) {
  uint64_t bytes = (type & 0xFF) == 0x16 ? 2 : 1;
  for (size_t i = 0; i < shape.size(); i += 4) bytes *= at<uint32_t>(shape.data(), i);
  return bytes;
}

void require_alive(const Memory& memory) {
  struct stat status;
  require(fstat(memory.descriptor, &status) == 0 && uint64_t(status.st_size) == memory.block_bytes,
          "registered memory is a live block, of the size that was given");
}

Status register_memory(Handle loaded, const void* described, uint32_t count, Handle* handle) {
  const void* place = at<const void*>(described, 32);
  require(count == 1 && at<uint32_t>(described, 28) == 2 && at<uint32_t>(place, 0) == 1,
          "memory is registered as part of a shared buffer");
  Memory memory{find(state.binaries, loaded),
                at<int32_t>(place, 16),
                at<uint64_t>(place, 8),
                at<uint64_t>(place, 24),
                at<uint32_t>(described, 24),
                {at<const char*>(described, 8), 4 * size_t{at<uint32_t>(described, 0)}},
                nullptr};
  require(memory.binary, "memory is registered with a live binary");
  require_alive(memory);
  require(memory.offset % 128 == 0, "a tensor is aligned for HTP's vectors");
  require(memory.offset + tensor_bytes(memory.type, memory.shape) <= memory.block_bytes,
          "a tensor lies inside its block");
  for (const Memory& other : state.memories) {
    require(other.binary != memory.binary || other.descriptor != memory.descriptor ||
                other.offset != memory.offset || other.shape != memory.shape,
            "a tensor is registered once");
  }
  CALL("memRegister");
  memory.block = static_cast<char*>(
      mmap(nullptr, memory.block_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.descriptor, 0));
  *handle = &state.memories.emplace_back(memory);
  return 0;
}

Status deregister_memory(const Handle* handle, uint32_t count) {
  const Memory* memory = find(state.memories, *handle);
  require(memory && count == 1, "only registered memory is deregistered");
  require_alive(*memory);
  munmap(memory->block, memory->block_bytes);
  state.memories.remove_if([&](const Memory& other) { return &other == memory; });
  CALL("memDeRegister");
  return 0;
}

// The data of the `index`th of some tensors, and its size. `copied` counts those in plain memory.
std::pair<char*, uint64_t> locate(const Binary* binary, const char* tensors, size_t index,
                                  int& copied) {
  const char* tensor = tensors + 144 * index;
  const uint32_t type = at<uint32_t>(tensor, 32), kind = at<uint32_t>(tensor, 96);
  const std::string_view shape(at<const char*>(tensor, 88), 4 * size_t{at<uint32_t>(tensor, 80)});
  const uint64_t bytes = tensor_bytes(type, shape);
  if (kind == 0) {
    require(at<uint32_t>(tensor, 112) == bytes, "a plain buffer has its tensor's size");
    ++copied;
    return {at<char*>(tensor, 104), bytes};
  }
  const Memory* memory = find(state.memories, at<Handle>(tensor, 104));
  require(kind == 1 && memory && memory->binary == binary, "a handle is of the graph's own binary");
  require(memory->type == type && memory->shape == shape,
          "a handle has its tensor's type and shape");
  require_alive(*memory);
  return {memory->block + memory->offset, bytes};
}

Status execute(Handle graph, const char* inputs, uint32_t input_count, char* outputs,
               uint32_t output_count, Handle, Handle) {
  const Binary* binary = nullptr;
  for (Binary& other : state.binaries) binary = find(other.graphs, graph) ? &other : binary;
  require(binary, "a graph runs while its binary is loaded");
  CALL("graphExecute");
  int copied = 0;
  put("run");
  put(binary->number);
  put(static_cast<std::string*>(graph)->c_str());
  put(input_count);
  put(output_count);
  for (uint32_t i = 0; i < input_count; ++i) {
    const auto [data, bytes] = locate(binary, inputs, i, copied);
    put(at<uint32_t>(inputs, 144 * i + 8));
    put(data, bytes);
  }
  for (uint32_t i = 0; i < output_count; ++i) put(at<uint32_t>(outputs, 144 * i + 8));
  for (uint32_t i = 0; i < output_count; ++i) {
    const auto [data, bytes] = locate(binary, outputs, i, copied);
    get(data, bytes);
  }
  fails("tensors_copied", copied);
  return 0;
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

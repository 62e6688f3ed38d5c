// Binaries, the memory that is registered with them, and their graphs.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include "emulator.h"
#include "power.h"

namespace {

// STAND_IN_BUILD_ID replaces it.
const char* own_build_id() {
  const char* given = std::getenv("STAND_IN_BUILD_ID");
  return given ? given : BUILD_ID;
}

struct LoadOptions {
  const void* group = nullptr;
  bool estimates = false, accelerates = false;
};

LoadOptions read_options(const void* const* options) {
  LoadOptions result;
  for (; options && *options; ++options) {
    require(at<uint32_t>(*options, 0) == 0, "an option of a load is HTP's own");
    const void* own = at<const void*>(*options, 8);
    const uint32_t kind = at<uint32_t>(own, 0);
    require(kind == 2 || kind == 6 || kind == 8, "an option of a load is a known one");
    if (kind == 2) result.group = own;
    if (kind == 6) result.estimates = at<bool>(own, 8);
    if (kind == 8) result.accelerates = at<bool>(own, 8);
  }
  return result;
}

Status load(Handle backend, Handle device, const void* const* options, const void* data,
            uint64_t bytes, Handle* loaded, Handle) {
  require(state.device && backend == &state.backend && device == &state.device, "a live device");
  require(reinterpret_cast<uintptr_t>(data) % 8 == 0, "a binary is aligned");
  const auto [group, estimates, accelerates] = read_options(options);
  const Handle first = group ? at<Handle>(group, 8) : nullptr;
  const Binary* leader = find(state.binaries, first);
  require(!first || (leader && leader->group == leader),
          "a group is joined by its live first member");
  const uint64_t room = leader ? leader->group_bytes : group ? at<uint64_t>(group, 16) : 0;
  require(!accelerates || memmem(data, bytes, own_build_id(), std::strlen(own_build_id())),
          "only the QNN that compiled a binary accelerates its load");
  // A binary that is refused once is refused again, whatever its options.
  static const void* refused = nullptr;
  if (fails("contextCreateFromBinary", first != nullptr, room)) refused = data;
  if (data == refused) return planted_fault("contextCreateFromBinary");
  if ((estimates || accelerates) && fails("load_switches", estimates, accelerates)) return kFailed;
  if (const Status crash = crashes("contextCreateFromBinary")) return crash;
  if (leader && leader->stale) return kRestarted;
  drop_votes();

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
  const bool stale = binary->stale;
  state.binaries.remove_if([&](const Binary& other) { return &other == binary; });
  CALL("contextFree");
  return stale ? kRestarted : 0;
}

Status retrieve(Handle loaded, const char* name, Handle* graph) {
  Binary* binary = find(state.binaries, loaded);
  require(binary, "a graph comes from a live binary");
  CALL("graphRetrieve");
  if (binary->stale) return kRestarted;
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
  Binary* binary = find(state.binaries, loaded);
  Memory memory{binary,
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
  if (binary->stale) return kRestarted;
  // QNN fills the DSP's address space with binaries, and leaves room only for the latest one's
  // buffers.
  if (!binary->has_room && binary != &state.binaries.back()) return logged_failure("<E> no room\n");
  binary->has_room = true;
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
  const bool stale = memory->binary->stale;
  state.memories.remove_if([&](const Memory& other) { return &other == memory; });
  CALL("memDeRegister");
  return stale ? kRestarted : 0;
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

// The same for all tensors at one address, after locate() has checked them.
std::pair<int, uint64_t> place_of(const char* tensors, size_t index) {
  const char* tensor = tensors + 144 * index;
  if (at<uint32_t>(tensor, 96) == 0) return {-1, at<uint64_t>(tensor, 104)};
  const Memory* memory = at<const Memory*>(tensor, 104);
  return {memory->descriptor, memory->offset};
}

Status execute(Handle graph, const char* inputs, uint32_t input_count, char* outputs,
               uint32_t output_count, Handle, Handle) {
  const Binary* binary = nullptr;
  for (Binary& other : state.binaries) binary = find(other.graphs, graph) ? &other : binary;
  require(binary, "a graph runs while its binary is loaded");
  int copied = 0, ignored = 0;
  for (uint32_t i = 0; i < input_count; ++i) locate(binary, inputs, i, ignored);
  // A call that fails leaves its outputs half written. It can be repeated only if none is an input.
  for (uint32_t i = 0; i < output_count; ++i) {
    const auto [data, bytes] = locate(binary, outputs, i, ignored);
    for (uint32_t k = 0; k < input_count; ++k) {
      require(place_of(inputs, k) != place_of(outputs, i), "no output is an input");
    }
    std::memset(data, 0x5A, bytes);
  }
  CALL("graphExecute");
  if (binary->stale) return kRestarted;
  log_clocks_in_force();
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

// What the stand-in for HTP remembers, and how its calls fail.
#pragma once

#include <cstdarg>
#include <list>
#include <string>
#include <vector>

#include "../stand_in.h"

namespace {

using Status = uint64_t;
using Handle = void*;
constexpr Status kFailed = 0xABC0000 + 1002;  // the high bits are no part of the code
constexpr Status kRestarted = 0xABC0000 + 1007, kLost = 0xABC0000 + 1011;

struct Binary {
  uint64_t number;
  const Binary* group;  // its first member
  uint64_t group_bytes;
  std::list<std::string> graphs;
  bool has_room = false;  // for its buffers, once it has registered some
  bool stale = false;     // since a crash
};

struct Voter {
  uint32_t id;
  uint32_t voltage = 0;  // at which it pins the clocks
  bool polls = false, fast_ddr = false;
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
  std::vector<Voter> voters;  // it keeps its room, so a later vote allocates nothing
  uint32_t last_voter = 0;
  std::vector<std::string> op_libraries;
  int emulator = -1;
  bool lost = false;  // for good, since a crash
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

// A load or a crash leaves the voters with no votes.
void drop_votes() {
  for (Voter& voter : state.voters) voter = {voter.id};
}

// STAND_IN_CRASH=NAME:N,N... crashes the NPU in those calls of that name. It restarts, unless
// STAND_IN_CRASH_IS_FATAL is set: then all later calls fail, with a code that tells nothing.
Status crashes(const char* name) {
  if (state.lost) return kFailed;
  const char* place = planted("STAND_IN_CRASH", name);
  static long calls = 0;
  if (!place) return 0;
  ++calls;
  for (char* end; std::strtol(place, &end, 10) != calls; place = end + 1) {
    if (*end != ',') return 0;
  }
  fails("crash");
  for (Binary& binary : state.binaries) binary.stale = true;
  drop_votes();
  state.lost = std::getenv("STAND_IN_CRASH_IS_FATAL");
  return state.lost ? kLost : kRestarted;
}

Status planted_fault(const char* name) { return logged_failure("<E> planted fault in %s\n", name); }

#define CALL(name, ...)                                       \
  if (fails(name, ##__VA_ARGS__)) return planted_fault(name); \
  if (const Status crash = crashes(name)) return crash

}  // namespace

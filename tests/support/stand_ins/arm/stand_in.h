// What the stand-ins for a board's libraries share.
//
// STAND_IN_LOG names a file that gets a line for each call. STAND_IN_FAIL=NAME:N makes the Nth call
// of that name fail. A misuse or a leak ends the process with status 99.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define EXPORTED extern "C" __attribute__((visibility("default")))

// The stand-ins read QNN's structs by offset, so that they share no mistake with the runner.
template <typename T>
T at(const void* start, size_t offset) {
  T value;
  std::memcpy(&value, static_cast<const char*>(start) + offset, sizeof value);
  return value;
}

inline void require(bool sound, const char* rule) {
  if (sound) return;
  std::fprintf(stderr, "stand-in: broken rule: %s\n", rule);
  _exit(99);
}

// What follows "NAME:" in a variable, or null if that names another call.
inline const char* planted(const char* variable, const char* name) {
  const char* fault = std::getenv(variable);
  const size_t length = std::strlen(name);
  const bool named = fault && std::strncmp(fault, name, length) == 0 && fault[length] == ':';
  return named ? fault + length + 1 : nullptr;
}

// Logs a call, and says whether it is to fail. It allocates nothing.
template <typename... Numbers>
bool fails(const char* name, Numbers... numbers) {
  if (const char* path = std::getenv("STAND_IN_LOG")) {
    char line[4096];
    int size = std::snprintf(line, sizeof line, "%s", name);
    ((size += std::snprintf(line + size, sizeof line - size, " %llu", 0ULL + numbers)), ...);
    line[size++] = '\n';
    const int log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    require(write(log, line, size) == size, "the log can be written");
    close(log);
  }
  const char* nth = planted("STAND_IN_FAIL", name);
  static int calls = 0;  // one for each set of arguments, which a name never changes
  return nth && ++calls == std::atoi(nth);
}

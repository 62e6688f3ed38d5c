// The connection to emulator.py, which starts at the first message.
#pragma once

#include <sys/socket.h>

#include "state.h"

namespace {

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

}  // namespace

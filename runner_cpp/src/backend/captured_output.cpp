#include "backend/captured_output.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <sstream>

#include "base/bytes.h"

namespace qnn_llama {

CapturedOutput::CapturedOutput(bool capture) {
  // Android has no memfd_create() before API level 30.
  if (capture) log_ = static_cast<int>(syscall(SYS_memfd_create, "qnn log", MFD_CLOEXEC));
  if (log_ < 0) return;
  std::fflush(stdout);
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    int& original = originals_[descriptor - STDOUT_FILENO];
    original = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (original >= 0) dup2(log_, descriptor);
  }
}

CapturedOutput::~CapturedOutput() {
  if (log_ < 0) return;
  std::fflush(stdout);
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    const int original = originals_[descriptor - STDOUT_FILENO];
    if (original < 0) continue;
    dup2(original, descriptor);
    close(original);
  }
  close(log_);
}

std::string CapturedOutput::errors() const {
  constexpr int kMostLines = 8;
  std::string text(1 << 16, '\0');
  text.resize(std::max<ssize_t>(pread(log_, text.data(), text.size(), 0), 0));
  std::istringstream lines(text);
  std::string found, line;
  for (int count = 0; count < kMostLines && std::getline(lines, line);) {
    // The delegate's mark, and ExecuTorch's.
    if (!starts_with(line, "[ERROR]") && !starts_with(line, "E ")) continue;
    found += "\n  " + line;
    ++count;
  }
  return found;
}

}  // namespace qnn_llama

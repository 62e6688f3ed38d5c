// The delegate's state is global to the process, and so is the lock on every call into it.
#pragma once

#include <mutex>

namespace qnn_llama {

[[nodiscard]] inline std::unique_lock<std::recursive_mutex> lock_delegate() {
  // Never destroyed: an app may close a session from a static destructor.
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

}  // namespace qnn_llama

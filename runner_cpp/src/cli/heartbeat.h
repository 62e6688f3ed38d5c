// Lets the program that reads the output tell a slow step from a stopped runner or a dead link.
#pragma once

#include <future>
#include <thread>

namespace qnn_llama {

// While one lives, a thread prints an empty line at once and then after each interval. It ends the
// process if the output has no reader any more, so that a runner does not outlive its server.
class Heartbeat {
 public:
  explicit Heartbeat(int interval_ms);
  ~Heartbeat();

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace qnn_llama

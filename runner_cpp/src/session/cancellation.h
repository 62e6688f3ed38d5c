// A request to cancel, which may come from another thread or a signal handler at any time.
#pragma once

#include <atomic>
#include <chrono>

namespace qnn_llama {

// A request between turns either overtook its turn or came too late for it. Only time tells them
// apart, so it counts for a turn that starts within kWait.
class Cancellation {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kWait{1};

  void request() {
    deadline_ = Clock::now() + kWait;
    requested_ = true;
  }

  void withdraw() { deadline_ = Clock::time_point::min(); }

  // However a turn ends, a request that it has seen must not end the next one too.
  struct Turn {
    explicit Turn(Cancellation& owner) : cancelled(owner.start_turn()), owner(owner) {}
    ~Turn() { owner.withdraw(); }

    const std::atomic<bool>& cancelled;
    Cancellation& owner;
  };

 private:
  // The deadline is set before the flag and read after it, so a request that races with this is
  // kept.
  const std::atomic<bool>& start_turn() {
    requested_ = false;
    if (Clock::now() < deadline_.load()) requested_ = true;
    return requested_;
  }

  static_assert(std::atomic<Clock::time_point>::is_always_lock_free);

  std::atomic<Clock::time_point> deadline_{Clock::time_point::min()};
  std::atomic<bool> requested_{false};
};

}  // namespace qnn_llama

// Reports on each graph of a self-test, and keeps the names of those that fail.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <string>

#include "self_test/self_test.h"

namespace qnn_llama {

template <typename Action>
double milliseconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return (std::chrono::steady_clock::now() - start) / std::chrono::duration<double, std::milli>(1);
}

std::string shape(const Step& step);

class Verdicts {
 public:
  // A graph is sound if no distance that it notes is above `limit`.
  Verdicts(double limit, const ResultCallback& on_result) : limit_(limit), on_result_(on_result) {}

  void loaded(double ms, const std::string& notes) const;
  // Reports on one graph, and says whether it is sound. `needs` names what it would need and lacks.
  bool check(const std::string& kind, const std::string& size, const std::string& needs,
             const std::function<void()>& action);
  // These two are for that action.
  void note_time(double ms) { ms_ = std::min(ms_, ms); }
  void note_distance(double distance) { distance_ = std::max(distance_, distance); }

  bool all_sound() const { return failed_.empty(); }
  void require_sound() const;

 private:
  const double limit_;
  const ResultCallback& on_result_;
  std::string failed_;  // their names
  double distance_;     // of the present graph: that of its worst row
  double ms_;           // and its quickest run
};

}  // namespace qnn_llama

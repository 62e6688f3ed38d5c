#include "generate/guesser.h"

#include <algorithm>

namespace qnn_llama {
namespace {

constexpr double kLearningRate = 0.125;
constexpr double kLeastHitRate = 0.25;  // even where a verify step is said to be almost free

}  // namespace

void Guesser::observe(const std::vector<int32_t>& ids) {
  if (length_ > 0) {
    double& rate = hit_rate_[std::min(length_, hit_rate_.size() - 1)];
    rate += kLearningRate * ((ids[source_] == ids.back()) - rate);
  }
  // The longest match and, of equals, the latest. A scan of a whole context takes microseconds.
  length_ = 0;
  const size_t size = ids.size();
  for (size_t end = size - 1; end > length_ && length_ < kLongestMatch; --end) {
    const size_t most = std::min(end, kLongestMatch);
    size_t length = 0;
    while (length < most && ids[end - 1 - length] == ids[size - 1 - length]) ++length;
    if (length > length_) length_ = length, source_ = end;
  }
}

bool Guesser::guess(const std::vector<int32_t>& ids, double overhead, int32_t* out,
                    int count) const {
  // A hit saves at least one step, so a rate above the overhead cannot lose.
  const double rate = hit_rate_[std::min(length_, hit_rate_.size() - 1)];
  if (count < 1 || rate <= std::max(overhead, kLeastHitRate)) return false;
  const size_t period = ids.size() - source_;  // past the end of the text, the copy repeats
  for (int i = 0; i < count; ++i) out[i] = ids[source_ + i % period];
  return true;
}

}  // namespace qnn_llama

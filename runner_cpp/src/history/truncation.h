// Drops the oldest turns of a history that has outgrown the context. README.md says how.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "history/history.h"

namespace qnn_llama {

struct Truncation {
  int context;
  int max_tokens;  // of the reply, and negative for no limit
  // Writes the prompt.
  std::function<std::vector<int32_t>(History)> encode;
  // Counts the tokens of any other history, which need not end as the prompt does.
  std::function<size_t(History)> count;
};

struct TruncatedPrompt {
  std::vector<int32_t> ids;
  size_t dropped_messages = 0;
};

// The prompt with as much of the history as leaves room for a reply. The leading system messages
// and the newest message always stay, so the prompt may yet be too long.
TruncatedPrompt truncated_prompt(const History& history, const Truncation& truncation);

}  // namespace qnn_llama

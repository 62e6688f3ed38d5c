// Reads whether a chat request wants thinking, and how much, in any server's spelling.
#pragma once

#include <optional>
#include <string>

#include "openai/fields.h"

namespace qnn_llama {

struct Reasoning {
  std::optional<bool> wanted;  // unset leaves it to the session and the template
  int budget = -1;             // in tokens; negative for no limit
  std::string place;           // of the key that set `wanted`
};

// The keys that read_reasoning() reads, followed by `others`.
Fields::Keys with_reasoning_keys(Fields::Keys others);

// A budget outranks an effort, and a switch outranks both.
Reasoning read_reasoning(const Fields& request);

}  // namespace qnn_llama

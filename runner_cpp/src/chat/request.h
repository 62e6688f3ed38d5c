// A chat request in OpenAI's format, read and checked. See docs/chat.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "generate/sampler.h"
#include "qnn_llama.h"
#include "schema/rules.h"

namespace qnn_llama {

struct ChatRequest {
  static constexpr size_t kMaxBytes = QNN_LLAMA_MAX_REQUEST_SIZE, kMaxTools = 128, kMaxStops = 64;

  // `defaults` is the sampling of a request that sets none. Throws an Error that names the key, for
  // whatever is malformed, unknown or cannot be honoured.
  static ChatRequest parse(std::string_view json, const qnn_llama_sampling& defaults);

  Json messages, tools;  // as a chat template takes them; `tools` is null if there are none
  std::optional<bool> thinking;
  ReplyRules rules;  // without the formats of thinking and tools, which are the model's

  int32_t max_tokens = -1;
  qnn_llama_sampling sampling{};
  Penalties penalties;
  std::vector<std::string> stops;
  std::optional<int> top_logprobs;  // set if logprobs are wanted

  std::optional<std::string> model;  // only repeated in the reply
  bool stream_usage = false;
};

}  // namespace qnn_llama

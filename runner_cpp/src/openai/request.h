// Chat requests and text requests in OpenAI's formats, read and checked. See docs/chat.md.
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

// Throws Error if the text is too long, or is not JSON.
Json parse_request(std::string_view text);

// What both kinds of request have. Each kind's read() takes the sampling of a request that sets
// none, and throws an Error that names the key, for whatever is malformed, unknown or cannot be
// honoured.
struct RequestSettings {
  static constexpr size_t kMaxBytes = QNN_LLAMA_MAX_REQUEST_SIZE, kMaxStops = 64;

  int32_t max_tokens = -1;
  qnn_llama_sampling sampling{};
  Penalties penalties;
  std::vector<std::string> stops;
  std::optional<int> top_logprobs;  // set if logprobs are wanted

  // The labels that tell one client from another, as JSON. Empty for a request that has none.
  std::string client;
  std::optional<std::string> model;  // only repeated in the reply
  bool stream_usage = false;
};

struct ChatRequest : RequestSettings {
  static constexpr size_t kMaxTools = 128;

  static ChatRequest read(const Json& json, const qnn_llama_sampling& defaults);

  Json messages, tools;  // as a chat template takes them; `tools` is null if there are none
  std::optional<bool> thinking;
  bool continues = false;  // the reply goes on from the last message, an assistant's
  std::optional<bool>
      truncates;             // whether old turns may be dropped; unset leaves it to the session
  int dropped_messages = 0;  // the session sets this as it writes the prompt
  ReplyRules rules;          // without the formats of thinking and tools, which are the model's
};

struct TextRequest : RequestSettings {
  static constexpr size_t kMaxPrompts = 64;

  struct Prompt {
    std::optional<std::string> text;
    std::vector<int32_t> ids;     // as given, or for the session to fill in from the text
    std::vector<size_t> offsets;  // of each id in the text, if the prompt's logprobs are wanted
  };

  static TextRequest read(const Json& json, const qnn_llama_sampling& defaults, int vocab_size);

  std::vector<Prompt> prompts;
  bool echo = false;
};

}  // namespace qnn_llama

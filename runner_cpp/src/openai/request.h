// Chat requests and text requests in OpenAI's formats, read and checked. See docs/chat.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "masks/rules.h"
#include "openai/settings.h"

namespace qnn_llama {

// Throws Error if the text is too long, or is not JSON.
Json parse_request(std::string_view text);

// Each kind's read() throws an Error that names the key, for whatever is malformed, or would change
// the answer and cannot be honoured.
struct ChatRequest : RequestSettings {
  static ChatRequest read(const Json& json, const ModelDefaults& model);

  Json messages, tools;  // as a chat template takes them; `tools` is null if there are none
  std::optional<bool> thinking;
  std::string thinking_key;  // the place of the key that set it
  int thinking_budget = -1;  // in tokens; negative for no limit
  bool wants_reply = true;   // otherwise the prompt ends with the last message, and is only counted
  bool continues = false;    // the reply goes on from the last message, an assistant's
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

  static TextRequest read(const Json& json, const ModelDefaults& model);

  std::vector<Prompt> prompts;
  bool echo = false;
};

}  // namespace qnn_llama

// A conversation as a chat template takes it.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace qnn_llama {

// Messages are as transformers takes them: `role`, `content` (a string or null),
// `reasoning_content`, `tool_calls`, `tool_call_id` and `name`.
using Messages = std::vector<Json>;

struct History {
  Messages messages;
  Json tools;  // a list, or null
};

constexpr size_t kShortIdSize = 9;  // Mistral's templates take a call's id of no other size

inline Json text_message(std::string_view role, std::string_view content) {
  return Json::object({{"role", role}, {"content", content}});
}

inline bool has_role(const Json& message, std::string_view role) {
  return message["role"].string() == role;
}

// Empty if the key is absent or null.
inline std::string text_at(const Json& object, std::string_view key) {
  const Json* text = object.find(key);
  return text ? text->string() : "";
}

inline const std::vector<Json>& calls_of(const Json& message) {
  static const std::vector<Json> kNone;
  const Json* calls = message.find("tool_calls");
  return calls ? calls->array() : kNone;
}

// The number of system messages with which a conversation starts.
inline size_t count_leading_system(const Messages& messages) {
  const auto is_system = [](const Json& message) { return has_role(message, "system"); };
  return std::find_if_not(messages.begin(), messages.end(), is_system) - messages.begin();
}

}  // namespace qnn_llama

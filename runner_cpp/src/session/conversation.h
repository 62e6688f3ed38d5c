// What has been said so far.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "history/history.h"

namespace qnn_llama {

struct Turn {
  std::string user;
  std::string assistant;
};

struct Conversation {
  // The chat so far, and then the user's next message.
  History history(std::string_view next) const {
    Messages messages;
    if (system_prompt) messages.push_back(text_message("system", *system_prompt));
    for (const Turn& turn : turns) {
      messages.push_back(text_message("user", turn.user));
      messages.push_back(text_message("assistant", turn.assistant));
    }
    messages.push_back(text_message("user", next));
    return {std::move(messages), /*tools=*/{}};
  }

  // A chat is kept as text, since a template may write its past differently on every turn.
  bool chat = false;
  std::optional<std::string> system_prompt;
  std::string adapter;  // empty for the base model
  std::vector<Turn> turns;
  std::tm date{};  // for templates that print it: the day on which the chat began

  // Raw text is kept as ids. In a chat, these are the latest sequence of ids with
  // its reply, until the next turn or request: they only keep its cache in a save.
  std::vector<int32_t> ids;
};

// The request whose prompt and reply are in the cache.
struct CachedRequest {
  std::string client;               // RequestSettings::client
  std::vector<int32_t> shared_ids;  // its system prompt and tools, which other clients may reuse
  std::tm date{};                   // that the template was given
};

// The number of ids with which both sequences start.
inline int common_start(const std::vector<int32_t>& a, const std::vector<int32_t>& b) {
  return static_cast<int>(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

}  // namespace qnn_llama

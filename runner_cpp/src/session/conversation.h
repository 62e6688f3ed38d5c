// What has been said so far.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <vector>

namespace qnn_llama {

struct Turn {
  std::string user;
  std::string assistant;
};

struct Conversation {
  // A chat is kept as text, since a template may write its past differently on every turn.
  bool chat = false;
  std::optional<std::string> system_prompt;
  std::vector<Turn> turns;
  std::tm date{};  // for templates that print it: the day on which the chat began

  // Raw text is kept as ids, the prefix first. In a chat, these are the latest chat request or
  // sequence of ids with its reply, until the next turn: they only keep its cache in a save.
  std::vector<int32_t> ids;
};

}  // namespace qnn_llama

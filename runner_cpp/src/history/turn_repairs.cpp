// The repairs for templates that insist on an order of roles.
#include <utility>

#include "history/repairs.h"

namespace qnn_llama::repairs {
namespace {

// Joins the messages from `first` up to `end` as paragraphs of one message.
Json joined(const Messages& messages, size_t first, size_t end) {
  Json result = messages[first];
  for (const char* key : {"content", "reasoning_content"}) {
    std::string all;
    for (size_t i = first; i < end; ++i) {
      const std::string text = text_at(messages[i], key);
      all += all.empty() || text.empty() ? text : "\n\n" + text;
    }
    if (!all.empty()) result.set(key, std::move(all));
  }
  return result;
}

void join_first(size_t count, Messages& messages) {
  messages[0] = joined(messages, 0, count);
  messages.erase(messages.begin() + 1, messages.begin() + count);
}

bool is_reply(const Json& message) {
  return has_role(message, "assistant") && calls_of(message).empty();
}

bool can_join(const Json& a, const Json& b) {
  return (has_role(a, "user") && has_role(b, "user")) || (is_reply(a) && is_reply(b));
}

}  // namespace

void join_system_prompts(History& history) {
  const size_t count = count_leading_system(history.messages);
  if (count > 1) join_first(count, history.messages);
}

// They stay in their place, so that the prompt before them stays in the cache.
void give_later_system_messages_to_user(History& history) {
  Messages& messages = history.messages;
  for (size_t i = count_leading_system(messages); i < messages.size(); ++i) {
    if (has_role(messages[i], "system")) messages[i].set("role", "user");
  }
}

void join_turns(History& history) {
  const Messages given = std::exchange(history.messages, {});
  for (size_t first = 0, end = 0; first < given.size(); first = end) {
    do {
      ++end;
    } while (end < given.size() && can_join(given[first], given[end]));
    history.messages.push_back(joined(given, first, end));
  }
}

// Adds empty messages, so that a user starts each turn and a reply ends it. Calls and their results
// stand between the two.
void add_missing_turns(History& history) {
  join_turns(history);  // which is better, where it is enough
  Messages& messages = history.messages;
  bool in_turn = false;
  for (Json& message : std::exchange(messages, {})) {
    if (has_role(message, "user")) {
      if (in_turn) messages.push_back(text_message("assistant", ""));
      in_turn = true;
    } else if (!has_role(message, "system")) {
      if (!in_turn) messages.push_back(text_message("user", ""));
      in_turn = !is_reply(message);
    }
    messages.push_back(std::move(message));
  }
  if (count_leading_system(messages) == messages.size()) {
    messages.push_back(text_message("user", ""));
  }
}

void give_system_prompt_to_user(History& history) {
  Messages& messages = history.messages;
  const size_t count = count_leading_system(messages);
  if (count == 0) return;
  const bool user_follows = count < messages.size() && has_role(messages[count], "user");
  join_first(count + user_follows, messages);
  messages[0].set("role", "user");
}

}  // namespace qnn_llama::repairs

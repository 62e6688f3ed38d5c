// The part of Session that writes the prompt of a chat, for a turn or for a request.
#include <algorithm>
#include <utility>

#include "session/session.h"

namespace qnn_llama {
namespace {

ChatOptions dated(const std::tm& date) {
  ChatOptions options;
  options.date = date;
  return options;
}

}  // namespace

std::vector<int32_t> Session::encode_chat(History history, ChatOptions options) const {
  if (no_think_ && !options.thinking) options.thinking = false;
  const ChatFormat& format = *model_->chat;
  return with_prefix(
      format.encode(*model_->tokenizer, format.repair(std::move(history), options), options));
}

// Fills prompt_, and returns how many messages it leaves out to make room for the reply.
size_t Session::fit_chat(const History& history, const ChatOptions& options, int max_tokens) {
  const auto encode = [&](History part) { return encode_chat(std::move(part), options); };
  if (!generator_) {
    prompt_ = encode(history);
    return 0;
  }
  const auto count = [&](History part) {
    ChatOptions plain = options;
    plain.ending = ChatOptions::Ending::kGenerationPrompt;
    return encode_chat(std::move(part), plain).size();
  };
  TruncatedPrompt prompt = truncated_prompt(history, {context(), max_tokens, encode, count});
  prompt_ = std::move(prompt.ids);
  return prompt.dropped_messages;
}

// The ids of the leading system messages and the tools, which other clients may reuse. Two chats
// that differ only in the user's first message show where that message starts. The last token
// before it is left out, since it may merge with the message's first characters.
std::vector<int32_t> Session::shared_ids(const History& history, const ChatOptions& options) const {
  const auto first = history.messages.begin();
  const auto followed_by = [&](const char* text) {
    History probe{{first, first + count_leading_system(history.messages)}, history.tools};
    probe.messages.push_back(text_message("user", text));
    return encode_chat(std::move(probe), options);
  };
  try {
    std::vector<int32_t> ids = followed_by("a");
    ids.resize(std::max(common_start(ids, followed_by("Z")) - 1, 0));
    return ids;
  } catch (const Error&) {
    return {};  // a template may take the real conversation and refuse these
  }
}

std::vector<int32_t> Session::shared_ids_of_turns() const {
  if (!chat()) return {};
  return shared_ids(conversation_.history(""), dated(conversation_.date));
}

// What the next turn will reuse, whatever its text: an empty message stands in for that.
std::vector<int32_t> Session::start_of_next_turn() const {
  ChatOptions options = dated(conversation_.date);
  options.ending = ChatOptions::Ending::kLastMessage;
  return encode_chat(conversation_.history(""), options);
}

// Fills prompt_, and returns how many of the oldest turns it leaves out.
size_t Session::write_turn_prompt(std::optional<std::string_view> text, int max_tokens) {
  ChatOptions options = dated(conversation_.date);
  if (!text) options.ending = ChatOptions::Ending::kLastMessage;
  return fit_chat(conversation_.history(text.value_or("")), options, max_tokens) / 2;
}

// Fills prompt_. A request with the restored system prompt and tools gets the date of the save,
// since a template prints the date before them, and another one would spoil their cache.
CachedRequest Session::write_request_prompt(ChatRequest& request) {
  History history{request.messages.array(), request.tools};
  if (own_system_prompt_ && !has_role(history.messages[0], "system")) {
    history.messages.insert(history.messages.begin(), text_message("system", *own_system_prompt_));
  }
  ChatOptions options;
  options.thinking = request.thinking;
  const auto owner_on = [&](const std::tm& date) {
    options.date = date;
    return CachedRequest{request.client, shared_ids(history, options), date};
  };
  CachedRequest owner = owner_on(restored_ids_.empty() ? now() : restored_date_);
  if (!restored_ids_.empty() && owner.shared_ids != restored_ids_) owner = owner_on(now());

  if (!request.wants_reply) options.ending = ChatOptions::Ending::kLastMessage;
  if (request.continues) options.ending = ChatOptions::Ending::kWithinLastMessage;
  if (request.truncates.value_or(truncates_)) {
    request.dropped_messages = static_cast<int>(fit_chat(history, options, request.max_tokens));
  } else {
    prompt_ = encode_chat(std::move(history), options);
  }
  return owner;
}

}  // namespace qnn_llama

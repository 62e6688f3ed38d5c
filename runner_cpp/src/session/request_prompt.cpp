// The part of Session that writes a chat request's prompt.
#include "openai/messages.h"
#include "session/session.h"

namespace qnn_llama {

// Fills prompt_. A request with the restored system prompt and tools gets the date of the save,
// since a template prints the date before them, and another one would spoil their cache.
CachedRequest Session::write_request_prompt(ChatRequest& request) {
  std::vector<Json> messages = request.messages.array();
  if (own_system_prompt_ && messages[0]["role"].string() != "system") {
    messages.insert(messages.begin(), text_message("system", *own_system_prompt_));
  }
  ChatOptions options;
  options.thinking = request.thinking;
  const auto dated = [&](const std::tm& date) {
    options.date = date;
    return CachedRequest{request.client, shared_ids(messages, request.tools, options), date};
  };
  CachedRequest result = dated(restored_ids_.empty() ? now() : restored_date_);
  if (!restored_ids_.empty() && result.shared_ids != restored_ids_) result = dated(now());
  prompt_ = encode_chat(Json::array(std::move(messages)), request.tools, options);
  return result;
}

}  // namespace qnn_llama

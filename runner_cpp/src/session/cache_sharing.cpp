// The part of Session that decides how much of the cache a prompt may reuse. `cached_tokens` and
// the timing tell a client how far its prompt matches the cache, so it must find no text there that
// another client sent, other than a system prompt and tools.
#include <algorithm>

#include "openai/messages.h"
#include "session/session.h"

namespace qnn_llama {

// Two chats that differ only in the user's first message show where that message starts. The last
// token before it is left out, since it may merge with the message's first characters.
std::vector<int32_t> Session::shared_ids(const std::vector<Json>& messages, const Json& tools,
                                         const ChatOptions& options) const {
  const auto is_system = [](const Json& message) { return message["role"].string() == "system"; };
  const auto system_end = std::find_if_not(messages.begin(), messages.end(), is_system);
  const auto followed_by = [&](const char* text) {
    Json probe = Json::array(messages.begin(), system_end);
    probe.push_back(text_message("user", text));
    return encode_chat(probe, tools, options);
  };
  try {
    std::vector<int32_t> ids = followed_by("a");
    ids.resize(std::max(common_start(ids, followed_by("Z")) - 1, 0));
    return ids;
  } catch (const Error&) {
    return {};  // a template may take the real conversation and refuse these
  }
}

// The shared start of what the cache was last filled with.
std::vector<int32_t> Session::shared_ids_in_cache() const {
  if (cached_request_) return cached_request_->shared_ids;
  if (!chat()) return {};
  std::vector<Json> messages;
  if (conversation_.system_prompt) {
    messages.push_back(text_message("system", *conversation_.system_prompt));
  }
  ChatOptions options;
  options.date = conversation_.date;
  return shared_ids(messages, /*tools=*/{}, options);
}

// Gives the cache to a request, or without one to the session's turns. If it had another owner, all
// that derives from that owner's own text is dropped.
void Session::hand_cache_to(std::optional<CachedRequest> request) {
  const bool same_owner = request && cached_request_ ? request->client == cached_request_->client
                                                     : !request && !cached_request_;
  if (!same_owner && generator_) {
    engine().truncate(common_start(engine().ids(), shared_ids_in_cache()));
    forget_learnt();
  }
  cached_request_ = std::move(request);
}

// The same before prompt_ is answered. A prompt that is too long is refused, and displaces nothing.
void Session::claim_cache(std::optional<CachedRequest> request) {
  if (prompt_.size() <= size_t(context())) hand_cache_to(std::move(request));
}

// Both would show in the timing of a later reply, and the guesses also in its number of steps.
void Session::forget_learnt() {
  scores_.clear();
  if (generator_) generator_->forget();
}

}  // namespace qnn_llama

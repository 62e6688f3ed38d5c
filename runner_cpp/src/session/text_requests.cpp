// The part of Session that answers text requests.
#include <algorithm>
#include <utility>

#include "openai/text_completion.h"
#include "session/session.h"

namespace qnn_llama {

std::string Session::complete_text(const Json& json, const ChunkCallback& on_chunk,
                                   const std::atomic<bool>& cancelled) {
  qnn_llama_request settings = default_request();
  TextRequest request = TextRequest::read(json, {settings.sampling, model_->manifest.vocab_size});
  const Variant& variant = choose_variant(request);
  const bool scoring = request.echo && request.top_logprobs;
  const auto sequence_of = [&](const TextRequest::Prompt& prompt) {
    return raw_sequence(prompt.ids, /*from_text=*/prompt.text.has_value());
  };
  // All prompts are checked first, since a request that is refused sends no chunk.
  for (TextRequest::Prompt& prompt : request.prompts) {
    if (prompt.text) {
      prompt.ids = model_->tokenizer->encode(*prompt.text, ControlTokens::kRecognised,
                                             scoring ? &prompt.offsets : nullptr);
    }
    // A client that scores a prompt drops the last logprob as the reply's, so a token must fit.
    const size_t needed = sequence_of(prompt).size() + (request.max_tokens > 0);
    if (generator_ && needed > size_t(context())) {
      throw Error(Code::kTooLong,
                  cat("the prompt is too long: its ", prompt.ids.size(),
                      " tokens need a context of ", needed, ", and the context holds ", context()),
                  "shorten it, or export the model with a larger --context");
    }
  }

  TextCompletion completion(*model_, request, on_chunk);
  std::vector<const char*> stops;
  for (const std::string& stop : request.stops) stops.push_back(stop.c_str());
  settings.max_tokens = request.max_tokens;
  settings.stop_strings = stops.data();
  settings.stop_string_count = stops.size();
  settings.user = &completion;
  settings.on_text = [](void* user, const char* text, size_t size) -> int {
    auto& to = *static_cast<TextCompletion*>(user);
    to.add_text({text, size});
    return to.refused();
  };

  for (size_t index = 0; index < request.prompts.size() * request.choices; ++index) {
    const TextRequest::Prompt& prompt = request.prompts[index / request.choices];
    settings.sampling = request.sampling_of(index % request.choices);
    prompt_ = sequence_of(prompt);
    const size_t unasked = prompt_.size() - prompt.ids.size();
    // A request that neither reads nor writes, such as a server's probe, leaves the cache alone.
    const bool idle = prompt.ids.empty() && request.max_tokens == 0;
    if (!idle) claim_cache(CachedRequest{request.client, /*shared_ids=*/{}, now()}, variant);
    // The echo follows the reading of the prompt, which scores it.
    bool started = false;
    const auto start = [&] {
      if (std::exchange(started, true)) return;
      const size_t count = scoring ? scores_.size() - unasked : 0;
      completion.start(prompt, count ? &scores_[unasked] : nullptr, count);
    };
    Extras extras;
    extras.penalties = request.penalties;
    extras.top_logprobs = request.top_logprobs;
    extras.on_token = [&](const DrawnToken& token) {
      start();
      completion.add_token(token);
      return !completion.refused();
    };
    if (scoring) {
      extras.scored = reuse_scores(*request.top_logprobs);
      extras.on_prompt_token = [&](const DrawnToken& token) { scores_.emplace_back(token); };
    }
    const qnn_llama_reply reply =
        idle ? empty_reply() : answer(settings, continues_text(), cancelled, extras);
    start();
    completion.end(reply, unasked);
    if (cancelled || completion.refused()) break;
  }
  return completion.finish();
}

// The choices of a task share their question and its examples, which need scoring only once.
// Keeps the scores of what prompt_ has in common with the latest scored prompt, and counts them.
size_t Session::reuse_scores(int top_logprobs) {
  if (std::exchange(scores_top_, top_logprobs) != top_logprobs) scores_.clear();
  const auto same = [](const ScoredToken& token, int32_t id) { return token.id == id; };
  scores_.erase(
      std::mismatch(scores_.begin(), scores_.end(), prompt_.begin(), prompt_.end(), same).first,
      scores_.end());
  if (scores_.empty()) scores_.emplace_back(prompt_[0]);
  return scores_.size();
}

}  // namespace qnn_llama

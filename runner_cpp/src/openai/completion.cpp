#include "openai/completion.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/xxh64.h"

namespace qnn_llama {
namespace {

constexpr char kChunk[] = "chat.completion.chunk";

Choice::Plan plan_of(const ChatRequest& request, const std::vector<int32_t>& prompt, int context,
                     const schema::CallRules* calls) {
  const ReplyRules& rules = request.rules;
  ReplySplitter::Form form;
  form.thinking = rules.thinking ? &*rules.thinking : nullptr;
  form.thinking_open = rules.starts_in_thinking;
  form.calls = calls;
  form.content_is_json = rules.content != ReplyRules::Content::kFree;
  form.content_open = !rules.begun.empty();
  form.continues = request.continues;
  form.streams_calls = request.stream;

  int room = context - static_cast<int>(prompt.size());
  if (request.max_tokens >= 0) room = std::min(room, request.max_tokens);
  Xxh64 hash;
  for (const int32_t id : prompt) hash.update(bytes_of(id));
  return {form, room, hash.digest()};
}

}  // namespace

Completion::Completion(const Model& model, const ChatRequest& request,
                       const std::vector<int32_t>& prompt, int context,
                       const schema::CallRules* calls, ChunkCallback on_chunk)
    : model_(model),
      request_(request),
      on_chunk_(std::move(on_chunk)),
      envelope_("chatcmpl-", request.model.value_or(model.manifest.name)),
      plan_(plan_of(request, prompt, context, calls)) {}

Steering& Completion::next_choice() {
  return choice_.emplace(model_, request_, plan_, static_cast<int>(choices_.size()));
}

bool Completion::send_news() {
  const std::optional<Json> delta = choice_->take_delta();
  if (delta && on_chunk_) send(envelope_(kChunk, {*delta}));
  return !refused_;
}

bool Completion::add(const DrawnToken& token) {
  const bool goes_on = choice_->add(token);
  return send_news() && goes_on;
}

bool Completion::end(qnn_llama_reply reply) {
  choice_->finish(reply);
  totals_.add(reply, /*new_prompt=*/choices_.empty());
  reasoning_tokens_ += choice_->reasoning_tokens();
  details_ = details_of(reply, request_);
  Json chunk = envelope_(kChunk, {*choice_->take_delta()});
  chunk.set("timings", totals_.timings());
  send(chunk);
  choices_.push_back(choice_->whole());
  return !refused_ && reply.stop_reason != QNN_LLAMA_STOP_CANCELLED;
}

std::string Completion::finish(const std::vector<std::string>& unenforced) {
  Json usage = totals_.usage();
  usage.set("completion_tokens_details", Json::object({{"reasoning_tokens", reasoning_tokens_}}));
  if (request_.stream_usage) {
    Json chunk = envelope_(kChunk, {});
    chunk.set("usage", usage);
    send(chunk);
  }
  details_.set("unenforced", Json::array(unenforced.begin(), unenforced.end()));
  details_.set("dropped_messages", request_.dropped_messages);
  Json result = envelope_("chat.completion", std::move(choices_));
  result.set("usage", std::move(usage));
  result.set("timings", totals_.timings());
  result.set("runner", std::move(details_));
  return result.text();
}

void Completion::send(const Json& chunk) {
  if (on_chunk_ && !refused_) refused_ = !on_chunk_(chunk.text());
}

}  // namespace qnn_llama

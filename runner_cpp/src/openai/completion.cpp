#include "openai/completion.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/xxh64.h"
#include "openai/spelling.h"

namespace qnn_llama {
namespace {

// The ids of calls differ within a conversation, yet a seed repeats them with the rest of a reply.
uint64_t call_seed(uint64_t seed, const std::vector<int32_t>& prompt) {
  Xxh64 hash;
  for (const int32_t id : prompt) hash.update(bytes_of(id));
  return hash.update(bytes_of(seed)).digest();
}

ReplySplitter::Marks marks_of(const ReplyRules& rules) {
  ReplySplitter::Marks marks;
  marks.thinking = rules.thinking ? &*rules.thinking : nullptr;
  marks.thinking_open = rules.starts_in_thinking;
  if (rules.tools.empty() || rules.tool_choice == ReplyRules::ToolChoice::kNone) return marks;
  marks.tools = &rules.tool_format;
  marks.content_is_json = rules.content != ReplyRules::Content::kFree;
  for (const ReplyRules::Tool& tool : rules.tools) marks.tool_names.push_back(tool.name);
  return marks;
}

}  // namespace

Completion::Completion(const Model& model, const ChatRequest& request,
                       const std::vector<int32_t>& prompt, ChunkCallback on_chunk)
    : model_(model),
      request_(request),
      on_chunk_(std::move(on_chunk)),
      envelope_("chatcmpl-", request.model.value_or(model.manifest.name)),
      call_seed_(call_seed(request.sampling.seed, prompt)),
      decoder_(*model.tokenizer),
      splitter_(marks_of(request.rules), *this) {
  if (request.rules.content != ReplyRules::Content::kFree) return;  // a stop would break the JSON
  std::vector<const char*> stops;
  for (const std::string& stop : request.stops) stops.push_back(stop.c_str());
  content_.start(stops.data(), stops.size());
}

bool Completion::add(const DrawnToken& token) {
  const std::vector<int32_t>& stop_ids = model_.manifest.stop_ids;
  if (std::find(stop_ids.begin(), stop_ids.end(), token.id) != stop_ids.end()) return true;
  const Tokenizer& tokenizer = *model_.tokenizer;
  const bool was_reasoning = splitter_.in_reasoning();
  if (splitter_.is_in_mark(tokenizer.bytes(token.id))) {
    splitter_.push(push_spelt(token.id, tokenizer, decoder_));
  } else {
    splitter_.push(decoder_.push(token.id));
  }
  reasoning_tokens_ += was_reasoning || splitter_.in_reasoning();
  if (request_.top_logprobs) {
    Json entry = describe(token.id, token.logprob), top = Json::array({});
    for (size_t i = 0; i < token.top_count; ++i) {
      top.push_back(describe(token.top[i].id, token.top[i].logprob));
    }
    entry.set("top_logprobs", std::move(top));
    delta_.logprobs.push_back(std::move(entry));
  }
  send_delta(nullptr);
  return !refused_ && !content_.stopped();
}

std::string Completion::finish(qnn_llama_reply reply) {
  splitter_.push(decoder_.flush());
  if (splitter_.in_call() && !content_.stopped()) {
    // A call that was cut short comes back as content, but no stop string ended it.
    delta_.content += content_.finish();
    content_.start(nullptr, 0);
  }
  splitter_.finish();
  delta_.content += content_.finish();
  if (content_.stopped()) reply.stop_reason = QNN_LLAMA_STOP_STRING;
  const bool has_calls = !whole_.calls.empty() || !delta_.calls.empty();
  const char* reason = finish_reason(reply.stop_reason, has_calls);
  send_delta(reason);
  if (request_.stream_usage) {
    Json chunk = envelope_("chat.completion.chunk", {});
    chunk.set("usage", usage(reply));
    send(chunk);
  }

  Json whole = message(whole_, /*with_role=*/true, /*with_content=*/true);
  if (has_calls && whole_.content.empty()) whole.set("content", Json());
  Json result = envelope_("chat.completion", {choice("message", std::move(whole), whole_, reason)});
  result.set("usage", usage(reply));
  result.set("runner", details_of(reply, request_.sampling.seed));
  return result.text();
}

void Completion::add_reasoning(std::string_view text) { delta_.reasoning += text; }

void Completion::add_content(std::string_view text) { delta_.content += content_.append(text); }

void Completion::add_call(const std::string& name, const std::string& arguments) {
  if (content_.stopped()) return;
  const uint64_t index = whole_.calls.size() + delta_.calls.size();
  const uint64_t id = Xxh64().update(bytes_of(call_seed_)).update(bytes_of(index)).digest();
  delta_.calls.push_back(
      Json::object({{"id", "call_" + hex_id(id)},
                    {"type", "function"},
                    {"function", Json::object({{"name", name}, {"arguments", arguments}})}}));
}

Json Completion::describe(int32_t id, float logprob) const {
  const std::string_view bytes = model_.tokenizer->bytes(id);
  const std::vector<uint8_t> values(bytes.begin(), bytes.end());
  return Json::object({{"token", utf8::repaired(bytes)},
                       {"id", id},
                       {"logprob", logprob},
                       {"bytes", Json::array(values.begin(), values.end())}});
}

Json Completion::message(const Parts& parts, bool with_role, bool with_content) const {
  Json result = Json::object({});
  if (with_role) result.set("role", "assistant");
  if (with_content) result.set("content", parts.content);
  if (!parts.reasoning.empty()) result.set("reasoning_content", parts.reasoning);
  if (!parts.calls.empty()) result.set("tool_calls", Json::array(parts.calls));
  return result;
}

Json Completion::choice(const char* key, Json message, const Parts& parts,
                        Json finish_reason) const {
  Json logprobs;
  if (request_.top_logprobs) logprobs = Json::object({{"content", Json::array(parts.logprobs)}});
  return Json::object({{"index", 0},
                       {key, std::move(message)},
                       {"logprobs", std::move(logprobs)},
                       {"finish_reason", std::move(finish_reason)}});
}

Json Completion::usage(const qnn_llama_reply& reply) const {
  Json usage = usage_of(reply);
  usage.set("completion_tokens_details", Json::object({{"reasoning_tokens", reasoning_tokens_}}));
  return usage;
}

// The whole grows only here, by what is sent, so the chunks add up to it.
void Completion::send_delta(const char* finish_reason) {
  Parts delta = std::exchange(delta_, {});
  whole_.reasoning += delta.reasoning;
  whole_.content += delta.content;
  whole_.logprobs.insert(whole_.logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
  for (Json& call : delta.calls) {
    whole_.calls.push_back(call);
    call.set("index", whole_.calls.size() - 1);
  }
  const bool has_text = !delta.reasoning.empty() || !delta.content.empty();
  const bool has_news = has_text || !delta.calls.empty() || !delta.logprobs.empty();
  if (!on_chunk_ || !(has_news || finish_reason)) return;
  const bool first = !std::exchange(started_, true);
  send(envelope_("chat.completion.chunk",
                 {choice("delta", message(delta, first, first || !delta.content.empty()), delta,
                         finish_reason ? Json(finish_reason) : Json())}));
}

void Completion::send(const Json& chunk) {
  if (on_chunk_ && !refused_) refused_ = !on_chunk_(chunk.text());
}

}  // namespace qnn_llama

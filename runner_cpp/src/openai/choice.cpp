#include "openai/choice.h"

#include <utility>

#include "base/bytes.h"
#include "base/xxh64.h"
#include "history/history.h"
#include "openai/envelope.h"
#include "openai/spelling.h"

namespace qnn_llama {

Choice::Choice(const Model& model, const ChatRequest& request, const Plan& plan, int index)
    : model_(model),
      request_(request),
      index_(index),
      prompt_hash_(plan.prompt_hash),
      decoder_(*model.tokenizer),
      splitter_(plan.form, *this) {
  decoder_.reset(request.continues);
  if (const ThinkingFormat* marks = plan.form.thinking) {
    budget_.emplace(*model.tokenizer, *marks, request.thinking_budget, plan.room);
  }
  if (const schema::CallRules* calls = plan.form.calls; calls && !calls->format.open.empty()) {
    // A call that the prompt has begun is read from its start.
    const std::string& begun = request.rules.begun;
    const size_t mark = begun.rfind(calls->format.open);
    if (mark != begun.npos) splitter_.push(std::string_view(begun).substr(mark));
  }
  if (request.rules.content != ReplyRules::Content::kFree) return;  // a stop would break the JSON
  std::vector<const char*> stops;
  for (const std::string& stop : request.stops) stops.push_back(stop.c_str());
  content_.start(stops.data(), stops.size());
}

const std::vector<int32_t>& Choice::banned() {
  banned_.clear();
  if (!budget_) return banned_;
  if (splitter_.awaits_answer()) banned_ = model_.manifest.stop_ids;
  if (!splitter_.in_reasoning() && (splitter_.awaits_answer() || budget_->is_spent())) {
    banned_.insert(banned_.end(), budget_->marks().begin(), budget_->marks().end());
  }
  return banned_;
}

// A call that has been opened will end the thinking by itself.
int32_t Choice::replace(int32_t drawn) {
  const bool stops = model_.manifest.is_stop_id(drawn);
  if (!splitter_.in_reasoning() || (splitter_.in_call() && !stops)) return drawn;
  return budget_->replace(drawn, tokens_, stops);
}

bool Choice::add(const DrawnToken& token) {
  if (model_.manifest.is_stop_id(token.id)) return true;
  const Tokenizer& tokenizer = *model_.tokenizer;
  const bool was_reasoning = splitter_.in_reasoning();
  if (splitter_.is_in_mark(tokenizer.bytes(token.id))) {
    splitter_.push(push_spelt(token.id, tokenizer, decoder_));
  } else {
    splitter_.push(decoder_.push(token.id));
  }
  ++tokens_;
  reasoning_tokens_ += was_reasoning || splitter_.in_reasoning();
  if (request_.top_logprobs) {
    Json entry = describe(token.id, token.logprob), top = Json::array({});
    for (size_t i = 0; i < token.top_count; ++i) {
      top.push_back(describe(token.top[i].id, token.top[i].logprob));
    }
    entry.set("top_logprobs", std::move(top));
    delta_.logprobs.push_back(std::move(entry));
  }
  return !content_.stopped();
}

void Choice::finish(qnn_llama_reply& reply) {
  // Half a character at the end of a call is no reason to take the call for text.
  if (!splitter_.in_call()) splitter_.push(decoder_.flush());
  if (splitter_.in_call() && !content_.stopped()) {
    // A call that was cut short may come back as content, but no stop string ended it.
    delta_.content += content_.finish();
    content_.start(nullptr, 0);
  }
  splitter_.finish();
  delta_.content += content_.finish();
  if (content_.stopped()) reply.stop_reason = QNN_LLAMA_STOP_STRING;
  finish_reason_ = finish_reason(reply.stop_reason, calls_ > 0);
}

void Choice::add_reasoning(std::string_view text) { delta_.reasoning += text; }

void Choice::add_content(std::string_view text) { delta_.content += content_.append(text); }

void Choice::begin_call(const std::string& name) {
  if (!content_.stopped()) delta_.calls.push_back({calls_++, name, ""});
}

void Choice::add_arguments(std::string_view json) {
  if (content_.stopped()) return;
  if (delta_.calls.empty()) delta_.calls.push_back({calls_ - 1, std::nullopt, ""});
  delta_.calls.back().arguments += json;
}

// The whole grows only here, so the deltas add up to it.
std::optional<Json> Choice::take_delta() {
  const Parts delta = std::exchange(delta_, {});
  whole_.reasoning += delta.reasoning;
  whole_.content += delta.content;
  whole_.logprobs.insert(whole_.logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
  std::vector<Json> calls;
  for (const Call& call : delta.calls) {
    if (call.name) {
      whole_.calls.push_back(call);
    } else {
      whole_.calls.back().arguments += call.arguments;
    }
    calls.push_back(describe(call, /*in_delta=*/true));
  }

  const bool first = !std::exchange(started_, true);
  Json message = Json::object({});
  if (first) message.set("role", "assistant");
  if (first || !delta.content.empty()) message.set("content", delta.content);
  if (!delta.reasoning.empty()) message.set("reasoning_content", delta.reasoning);
  if (!calls.empty()) message.set("tool_calls", Json::array(std::move(calls)));
  if (message.members().empty() && delta.logprobs.empty() && !finish_reason_) return std::nullopt;
  return wrap("delta", std::move(message), delta);
}

Json Choice::whole() const {
  const bool only_calls = calls_ > 0 && whole_.content.empty();
  Json message =
      Json::object({{"role", "assistant"}, {"content", only_calls ? Json() : whole_.content}});
  if (!whole_.reasoning.empty()) message.set("reasoning_content", whole_.reasoning);
  std::vector<Json> calls;
  for (const Call& call : whole_.calls) calls.push_back(describe(call, /*in_delta=*/false));
  if (!calls.empty()) message.set("tool_calls", Json::array(std::move(calls)));
  return wrap("message", std::move(message), whole_);
}

Json Choice::describe(int32_t id, float logprob) const {
  const std::string_view bytes = model_.tokenizer->bytes(id);
  const std::vector<uint8_t> values(bytes.begin(), bytes.end());
  return Json::object({{"token", utf8::repaired(bytes)},
                       {"id", id},
                       {"logprob", logprob},
                       {"bytes", Json::array(values.begin(), values.end())}});
}

// A seed repeats a call's id with the rest of the reply.
Json Choice::describe(const Call& call, bool in_delta) const {
  Json result = Json::object({}), function = Json::object({});
  if (call.name) {
    const uint64_t parts[] = {prompt_hash_, request_.sampling_of(index_).seed, call.index};
    const std::string id = hex_id(Xxh64().update(bytes_of(parts)).digest());
    const CallSyntax syntax = request_.rules.tool_format.syntax;
    const bool is_mistral = syntax == CallSyntax::kList || syntax == CallSyntax::kNamed;
    result.set("id", is_mistral ? id.substr(0, kShortIdSize) : "call_" + id);
    result.set("type", "function");
    function.set("name", *call.name);
  }
  function.set("arguments", call.arguments);
  result.set("function", std::move(function));
  if (in_delta) result.set("index", call.index);
  return result;
}

Json Choice::wrap(const char* key, Json message, const Parts& parts) const {
  Json logprobs;
  if (request_.top_logprobs) logprobs = Json::object({{"content", Json::array(parts.logprobs)}});
  return Json::object({{"index", index_},
                       {key, std::move(message)},
                       {"logprobs", std::move(logprobs)},
                       {"finish_reason", finish_reason_ ? Json(finish_reason_) : Json()}});
}

}  // namespace qnn_llama

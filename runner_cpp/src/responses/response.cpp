#include "responses/response.h"

#include <utility>

namespace qnn_llama {
namespace {

Json translate_usage(const Json& usage) {
  Json input_details = usage["prompt_tokens_details"];
  input_details.set("cache_write_tokens", 0);  // a count for billing, which clients require
  return Json::object({{"input_tokens", usage["prompt_tokens"]},
                       {"input_tokens_details", std::move(input_details)},
                       {"output_tokens", usage["completion_tokens"]},
                       {"output_tokens_details", usage["completion_tokens_details"]},
                       {"total_tokens", usage["total_tokens"]}});
}

Json with_ignored_keys(Json runner, IgnoredKeys ignored) {
  for (const Json& place : runner["ignored_keys"].array()) ignored.add(place.string());
  runner.set("ignored_keys", Json::array(ignored.places().begin(), ignored.places().end()));
  return runner;
}

}  // namespace

Response::Response(const ResponsesRequest& request, ChunkCallback on_event)
    : request_(request), on_event_(std::move(on_event)) {}

bool Response::add(const Json& chunk) {
  if (id_.empty()) start(chunk);
  for (const Json& choice : chunk["choices"].array()) {
    if (const Json* logprobs = choice.find("logprobs")) {
      for (const Json& token : (*logprobs)["content"].array()) logprobs_.push_back(token);
    }
    add_delta(choice["delta"]);
  }
  return !refused_;
}

Json Response::finish(const Json& completion) {
  if (id_.empty()) start(completion);
  const std::string& reason = completion["choices"].array()[0]["finish_reason"].string();
  const bool cancelled = reason == "cancelled", whole = !cancelled && reason != "length";
  if (whole && !answered_)
    open(OutputItem::kMessage);  // agents take no answer as a reason to go on
  const char* status = whole ? "completed" : "incomplete";
  close(status);

  Json response = response_;
  response.set("status", cancelled ? "cancelled" : status);
  if (reason == "length") {
    response.set("incomplete_details", Json::object({{"reason", "max_output_tokens"}}));
  }
  response.set("output", Json::array(output_));
  response.set("usage", translate_usage(completion["usage"]));
  response.set("timings", completion["timings"]);
  send(status, {{"response", response}});
  response.set("runner", with_ignored_keys(completion["runner"], request_.ignored_keys));
  return response;
}

void Response::start(const Json& chunk) {
  const std::string& chat_id = chunk["id"].string();
  id_ = chat_id.substr(chat_id.find('-') + 1);
  response_ = Json::object({{"id", "resp_" + id_},
                            {"object", "response"},
                            {"created_at", chunk["created"]},
                            {"model", chunk["model"]},
                            {"status", "in_progress"},
                            {"error", Json()},
                            {"incomplete_details", Json()},
                            {"output", Json::array({})},
                            {"usage", Json()}});
  for (const Json& setting : request_.settings.members()) response_.set(setting.key(), setting);
  send("created", {{"response", response_}});
  send("in_progress", {{"response", response_}});
}

// One token may end a call and begin text, or end text and begin a call.
void Response::add_delta(const Json& delta) {
  std::vector<Json> calls;
  if (delta.find("tool_calls")) calls = delta["tool_calls"].array();
  auto call = calls.begin();
  for (; call != calls.end() && (*call)["index"].integer() < calls_; ++call) add_to_call(*call);
  add_text(request_.summarizes ? OutputItem::kSummary : OutputItem::kReasoning,
           delta.find("reasoning_content"));
  add_text(OutputItem::kMessage, delta.find("content"));
  for (; call != calls.end(); ++call) add_to_call(*call);
}

void Response::add_to_call(const Json& call) {
  if (call["index"].integer() == calls_) {
    ++calls_;
    open(OutputItem::kCall, call);
  }
  logprobs_.clear();
  if (const Json* arguments = call["function"].find("arguments"))
    open_->append(arguments->string());
}

void Response::add_text(OutputItem::Kind kind, const Json* text) {
  if (!text || text->string().empty()) return;
  if (!open_ || open_->kind() != kind) open(kind);
  open_->append(text->string(), std::exchange(logprobs_, {}));
}

void Response::open(OutputItem::Kind kind, const Json& call) {
  close("completed");
  answered_ |= kind == OutputItem::kMessage || kind == OutputItem::kCall;
  const auto send_event = [this](const std::string& type, Json::Members keys) {
    send(type, std::move(keys));
  };
  open_.emplace(kind, id_, output_.size(), send_event, call);
}

void Response::close(const char* status) {
  if (open_) output_.push_back(open_->close(status));
  open_.reset();
}

void Response::send(const std::string& type, Json::Members keys) {
  if (!on_event_ || refused_) return;
  keys.insert(keys.begin(), {{"type", "response." + type}, {"sequence_number", events_++}});
  refused_ = !on_event_(Json::object(std::move(keys)).text());
}

}  // namespace qnn_llama

#include "responses/item.h"

#include <utility>

namespace qnn_llama {
namespace {

// What the API calls things in each kind of item. The text of any but a call is in one part.
struct Names {
  const char *type, *id_prefix, *text_events;
  const char *part_type, *part_events, *part_list;
};

constexpr Names kNames[] = {
    // in the order of OutputItem::Kind
    {"message", "msg_", "output_text", "output_text", "content_part", "content"},
    {"reasoning", "rs_", "reasoning_text", "reasoning_text", "content_part", "content"},
    {"reasoning", "rs_", "reasoning_summary_text", "summary_text", "reasoning_summary_part",
     "summary"},
    {"function_call", "fc_", "function_call_arguments", nullptr, nullptr, nullptr},
};

}  // namespace

OutputItem::OutputItem(Kind kind, const std::string& response_id, size_t index, Send send,
                       const Json& call)
    : kind_(kind),
      id_(cat(kNames[kind].id_prefix, response_id, "_", index)),
      index_(index),
      send_(std::move(send)),
      call_(call) {
  send_("output_item.added",
        {{"output_index", index_}, {"item", item("in_progress", /*with_part=*/false)}});
  if (kind_ != kCall) send_within(cat(kNames[kind_].part_events, ".added"), {{"part", part()}});
}

void OutputItem::append(const std::string& text, const std::vector<Json>& logprobs) {
  if (text.empty()) return;
  text_ += text;
  logprobs_.insert(logprobs_.end(), logprobs.begin(), logprobs.end());
  Json::Members keys = {{"delta", text}};
  if (kind_ == kMessage) keys.emplace_back("logprobs", Json::array(logprobs));
  send_within(cat(kNames[kind_].text_events, ".delta"), std::move(keys));
}

Json OutputItem::close(const char* status) {
  Json::Members keys = {{kind_ == kCall ? "arguments" : "text", text_}};
  if (kind_ == kMessage) keys.emplace_back("logprobs", Json::array(logprobs_));
  if (kind_ == kCall) keys.emplace_back("name", call_["function"]["name"]);
  send_within(cat(kNames[kind_].text_events, ".done"), std::move(keys));
  if (kind_ != kCall) send_within(cat(kNames[kind_].part_events, ".done"), {{"part", part()}});
  const Json whole = item(status, /*with_part=*/true);
  send_("output_item.done", {{"output_index", index_}, {"item", whole}});
  return whole;
}

Json OutputItem::item(const char* status, bool with_part) const {
  Json result = Json::object({{"id", id_}, {"type", kNames[kind_].type}, {"status", status}});
  if (kind_ == kCall) {
    result.set("call_id", call_["id"]);
    result.set("name", call_["function"]["name"]);
    result.set("arguments", text_);
    return result;
  }
  if (kind_ == kMessage) result.set("role", "assistant");
  if (kind_ == kReasoning) result.set("summary", Json::array({}));
  Json parts = Json::array({});
  if (with_part) parts.push_back(part());
  result.set(kNames[kind_].part_list, std::move(parts));
  return result;
}

Json OutputItem::part() const {
  Json result = Json::object({{"type", kNames[kind_].part_type}, {"text", text_}});
  if (kind_ == kMessage) {
    result.set("annotations", Json::array({}));
    result.set("logprobs", Json::array(logprobs_));
  }
  return result;
}

// An event about something within the item says which item and part that is.
void OutputItem::send_within(const std::string& type, Json::Members keys) const {
  keys.insert(keys.begin(), {{"item_id", id_}, {"output_index", index_}});
  if (kind_ != kCall) keys.emplace_back(cat(kNames[kind_].part_list, "_index"), 0);
  send_(type, std::move(keys));
}

}  // namespace qnn_llama

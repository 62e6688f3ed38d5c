#include "cli/replies.h"

namespace qnn_llama {
namespace {

std::string text_at(const Json& object, std::string_view key) {
  return object.find(key) ? object[key].string() : "";
}

// The arguments of a call that was cut short are no JSON, and stay a string.
std::string call_line(const Json& function) {
  Json arguments = function["arguments"];
  try {
    arguments = Json::parse(arguments.string());
  } catch (const Error&) {
  }
  return "\n" + Json::object({{"name", function["name"]}, {"arguments", arguments}}).text();
}

void add_choice(const Json& choice, PlainReply& plain) {
  if (choice["index"].integer() > 0) plain.content += "\n";
  const Json* message = choice.find("message");
  plain.content += message ? text_at(*message, "content") : text_at(choice, "text");
  if (!message || !message->find("tool_calls")) return;
  for (const Json& call : (*message)["tool_calls"].array()) {
    plain.calls += call_line(call["function"]);
  }
}

void add_item(const Json& item, PlainReply& plain) {
  const std::string& type = item["type"].string();
  if (type == "function_call") plain.calls += call_line(item);
  if (type == "message") plain.content += item["content"].array()[0]["text"].string();
}

}  // namespace

Delta Delta::of(const Json& chunk) {
  if (!chunk.find("choices")) {
    const std::string &type = chunk["type"].string(), text = text_at(chunk, "delta");
    if (type == "response.output_text.delta") return {"", text};
    return {type.rfind("response.reasoning", 0) == 0 ? text : "", ""};
  }
  if (chunk["choices"].array().empty()) return {};  // the chunk with the usage
  const Json& choice = chunk["choices"].array()[0];
  const int index = choice["index"].integer();
  const Json* delta = choice.find("delta");
  if (!delta) return {"", text_at(choice, "text"), index};
  return {text_at(*delta, "reasoning_content"), text_at(*delta, "content"), index};
}

PlainReply PlainReply::of(const Json& reply) {
  PlainReply plain;
  if (reply.find("choices")) {
    for (const Json& choice : reply["choices"].array()) add_choice(choice, plain);
  } else {
    for (const Json& item : reply["output"].array()) add_item(item, plain);
  }
  if (plain.content.empty()) plain.calls.erase(0, 1);
  return plain;
}

qnn_llama_reply counts_of(const Json& reply) {
  const Json &usage = reply["usage"], &details = reply["runner"];
  const std::string input = reply.find("choices") ? "prompt_tokens" : "input_tokens";
  qnn_llama_reply counts{};
  counts.prompt_count = usage[input].integer();
  counts.output_count = usage["total_tokens"].integer() - counts.prompt_count;
  counts.cached_tokens = usage[input + "_details"]["cached_tokens"].integer();
  counts.first_token_ms = details["first_token_ms"].number();
  counts.decode_ms = details["decode_ms"].number();
  while (details["stop_reason"].string() != qnn_llama_stop_reason_name(counts.stop_reason)) {
    counts.stop_reason = static_cast<qnn_llama_stop_reason>(counts.stop_reason + 1);
  }
  return counts;
}

}  // namespace qnn_llama

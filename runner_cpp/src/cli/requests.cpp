#include "cli/requests.h"

#include "base/printable.h"

namespace qnn_llama {
namespace {

const Json* part_of(const Json& reply, std::string_view key) {
  const std::vector<Json>& choices = reply["choices"].array();
  if (choices.empty()) return nullptr;  // the chunk with the usage
  const Json* delta = choices[0].find("delta");
  const Json* message = delta ? delta : choices[0].find("message");
  return message ? message->find(key) : nullptr;
}

}  // namespace

FlaggedRequest::FlaggedRequest(const std::string& given, const Flags& flags) : text(given) {
  if (given.size() > QNN_LLAMA_MAX_REQUEST_SIZE) return;
  try {
    Json request = Json::parse(given);
    stream = request.find("stream") && request["stream"].boolean();
    const auto fill = [&](const char* key, const auto& value) {
      if (value && !request.find(key)) request.set(key, *value);
    };
    fill("max_tokens", flags.max_tokens);
    fill("temperature", flags.temperature);
    fill("top_k", flags.top_k);
    fill("top_p", flags.top_p);
    fill("min_p", flags.min_p);
    fill("repetition_penalty", flags.repetition_penalty);
    fill("seed", flags.seed);
    const Json stops = Json::array(flags.stops.begin(), flags.stops.end());
    fill("stop", flags.stops.empty() ? nullptr : &stops);
    text = request.text();
  } catch (const Error&) {
  }
}

std::string text_of(const Json& reply, std::string_view key) {
  if (const Json* text = part_of(reply, key)) return text->string();
  std::string lines;
  for (const Json& choice : reply["choices"].array()) {
    if (choice.find("text") && key == "content") lines += "\n" + choice["text"].string();
  }
  return lines.erase(0, 1);
}

int choice_of(const Json& chunk) {
  const std::vector<Json>& choices = chunk["choices"].array();
  return choices.empty() ? 0 : choices[0]["index"].integer();
}

std::string call_lines(const Json& completion) {
  const Json* calls = part_of(completion, "tool_calls");
  if (!calls) return "";
  std::string lines;
  for (const Json& call : calls->array()) {
    const Json& function = call["function"];
    const Json arguments = Json::parse(function["arguments"].string());
    lines += "\n" + Json::object({{"name", function["name"]}, {"arguments", arguments}}).text();
  }
  return part_of(completion, "content") ? lines : lines.substr(1);
}

qnn_llama_reply counts_of(const Json& completion) {
  const Json &usage = completion["usage"], &details = completion["runner"];
  qnn_llama_reply reply{};
  reply.prompt_count = usage["prompt_tokens"].integer();
  reply.output_count = usage["completion_tokens"].integer();
  reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].integer();
  reply.first_token_ms = details["first_token_ms"].number();
  reply.decode_ms = details["decode_ms"].number();
  while (details["stop_reason"].string() != qnn_llama_stop_reason_name(reply.stop_reason)) {
    reply.stop_reason = static_cast<qnn_llama_stop_reason>(reply.stop_reason + 1);
  }
  return reply;
}

std::string error_line(const Error& error) {
  const Json body = Json::object({
      {"message", printable(error.what())},
      {"type", is_bad_input(error) ? "invalid_request_error" : "server_error"},
      {"param", Json()},
      {"code", error.code() == Code::kTooLong ? Json("context_length_exceeded") : Json()},
  });
  return Json::object({{"error", body}}).text() + "\n";
}

}  // namespace qnn_llama

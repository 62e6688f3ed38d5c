#include "cli/requests.h"

#include "base/json.h"
#include "base/printable.h"

namespace qnn_llama {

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

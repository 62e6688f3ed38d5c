#include "openai/envelope.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <random>
#include <utility>

#include "generate/stop_reason.h"

namespace qnn_llama {
namespace {

std::string random_id() {
  std::random_device random;
  return hex_id(uint64_t(random()) << 32 | random());
}

}  // namespace

Envelope::Envelope(const char* id_prefix, std::string model)
    : id_(id_prefix + random_id()), model_(std::move(model)), created_(std::time(nullptr)) {}

Json Envelope::operator()(const char* object, std::vector<Json> choices) const {
  return Json::object({{"id", id_},
                       {"object", object},
                       {"created", created_},
                       {"model", model_},
                       {"choices", Json::array(std::move(choices))}});
}

std::string hex_id(uint64_t value) {
  return cat(std::hex, std::setfill('0'), std::setw(16), value);
}

const char* finish_reason(qnn_llama_stop_reason reason, bool has_calls) {
  if (reason == QNN_LLAMA_STOP_CANCELLED) return "cancelled";
  if (reason == QNN_LLAMA_STOP_MAX_TOKENS || reason == QNN_LLAMA_STOP_CONTEXT_FULL) return "length";
  return has_calls ? "tool_calls" : "stop";
}

void Totals::add(const qnn_llama_reply& reply, bool new_prompt, int unasked) {
  if (new_prompt) {
    prompt_ += reply.prompt_count - unasked;
    cached_ += std::max(reply.cached_tokens - unasked, 0);
  }
  output_ += reply.output_count;
  decoded_ += std::max<int>(reply.output_count, 1) - 1;
  prompt_ms_ += reply.first_token_ms;
  decode_ms_ += reply.decode_ms;
}

Json Totals::usage() const {
  return Json::object({
      {"prompt_tokens", prompt_},
      {"completion_tokens", output_},
      {"total_tokens", prompt_ + output_},
      {"prompt_tokens_details", Json::object({{"cached_tokens", cached_}})},
  });
}

Json Totals::timings() const {
  const auto rate = [](int tokens, double ms) { return ms > 0 ? tokens * 1000 / ms : 0; };
  return Json::object({
      {"cache_n", cached_},
      {"prompt_n", prompt_ - cached_},
      {"prompt_ms", prompt_ms_},
      {"prompt_per_second", rate(prompt_ - cached_, prompt_ms_)},
      {"predicted_n", output_},
      {"predicted_ms", decode_ms_},
      {"predicted_per_second", rate(decoded_, decode_ms_)},
  });
}

Json details_of(const qnn_llama_reply& reply, const RequestSettings& request) {
  const std::vector<std::string>& ignored = request.ignored_keys.places();
  return Json::object({
      {"prompt_ids", Json::array(reply.prompt_ids, reply.prompt_ids + reply.prompt_count)},
      {"output_ids", Json::array(reply.output_ids, reply.output_ids + reply.output_count)},
      {"stop_reason", stop_reason_name(reply.stop_reason)},
      {"seed", request.sampling.seed},
      {"decode_steps", reply.decode_steps},
      {"verify_steps", reply.verify_steps},
      {"first_token_ms", reply.first_token_ms},
      {"decode_ms", reply.decode_ms},
      {"ignored_keys", Json::array(ignored.begin(), ignored.end())},
  });
}

}  // namespace qnn_llama

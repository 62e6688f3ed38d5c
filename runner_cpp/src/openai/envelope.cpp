#include "openai/envelope.h"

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

Json usage_of(const qnn_llama_reply& reply) {
  return Json::object({
      {"prompt_tokens", reply.prompt_count},
      {"completion_tokens", reply.output_count},
      {"total_tokens", reply.prompt_count + reply.output_count},
      {"prompt_tokens_details", Json::object({{"cached_tokens", reply.cached_tokens}})},
  });
}

Json details_of(const qnn_llama_reply& reply, uint64_t seed) {
  return Json::object({
      {"prompt_ids", Json::array(reply.prompt_ids, reply.prompt_ids + reply.prompt_count)},
      {"output_ids", Json::array(reply.output_ids, reply.output_ids + reply.output_count)},
      {"stop_reason", stop_reason_name(reply.stop_reason)},
      {"seed", seed},
      {"decode_steps", reply.decode_steps},
      {"verify_steps", reply.verify_steps},
      {"first_token_ms", reply.first_token_ms},
      {"decode_ms", reply.decode_ms},
  });
}

}  // namespace qnn_llama

#include "cli/report.h"

#include <iomanip>

#include "base/error.h"
#include "base/json.h"
#include "base/printable.h"

namespace qnn_llama {
namespace {

// The first token comes with the prompt, so it does not count.
double tokens_per_second(const qnn_llama_reply& reply) {
  return reply.output_count > 1 ? (reply.output_count - 1) * 1000 / reply.decode_ms : 0;
}

}  // namespace

std::string turn_json(const qnn_llama_reply& reply, double load_ms, uint64_t seed) {
  const Json json = Json::object({
      {"text", std::string_view(reply.text, reply.text_size)},
      {"prompt_ids", Json::array(reply.prompt_ids, reply.prompt_ids + reply.prompt_count)},
      {"output_ids", Json::array(reply.output_ids, reply.output_ids + reply.output_count)},
      {"stop_reason", qnn_llama_stop_reason_name(reply.stop_reason)},
      {"seed", seed},
      {"cached_tokens", reply.cached_tokens},
      {"dropped_turns", reply.dropped_turns},
      {"decode_steps", reply.decode_steps},
      {"verify_steps", reply.verify_steps},
      {"load_ms", load_ms},
      {"first_token_ms", reply.first_token_ms},
      {"decode_ms", reply.decode_ms},
      {"tokens_per_second", tokens_per_second(reply)},
  });
  return json.text() + "\n";
}

std::string self_test_line(const Json& result) {
  const std::string& verdict = result["verdict"].string();
  std::string line = cat(std::left, std::setw(6), verdict == "fail" ? "FAIL" : verdict,
                         std::setw(30), result["name"].string());
  if (const Json* ms = result.find("ms")) {
    line += cat(std::fixed, std::setprecision(1), std::setw(9), ms->number(), " ms");
  }
  if (const Json* distance = result.find("distance")) {
    line += cat(std::fixed, std::setprecision(3),
                result["kind"].string() == "texts" ? "   states off by " : "   logits off by ",
                distance->number(), ", limit ", result["limit"].number());
  }
  if (const Json* needs = result.find("needs")) line += "needs " + needs->string();
  if (const Json* error = result.find("error")) line += printable(error->string());
  line += "\n";
  if (const Json* notes = result.find("notes")) {
    std::istringstream lines(notes->string());
    for (std::string note; std::getline(lines, note);) line += cat("note: ", printable(note), "\n");
  }
  return line;
}

std::string turn_summary(const qnn_llama_reply& reply, const qnn_llama_info& info) {
  std::string text;
  if (reply.dropped_turns > 0) {
    text += cat("note: dropped the oldest ", reply.dropped_turns, " turn(s) to fit the context of ",
                info.context, " tokens\n");
  }
  if (reply.stop_reason == QNN_LLAMA_STOP_CONTEXT_FULL) {
    text += cat("note: the reply ends because the context of ", info.context, " tokens is full\n");
  }
  return text + cat(std::fixed, std::setprecision(2), "prompt: ", reply.prompt_count, " tokens (",
                    reply.cached_tokens, " cached), first token after ",
                    reply.first_token_ms / 1000, " s; reply: ", reply.output_count, " tokens, ",
                    tokens_per_second(reply), " tokens/s (",
                    qnn_llama_stop_reason_name(reply.stop_reason), ")\n");
}

}  // namespace qnn_llama

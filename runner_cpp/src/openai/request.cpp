#include "openai/request.h"

#include "base/utf8.h"
#include "generate/logprobs.h"
#include "openai/fields.h"
#include "openai/messages.h"
#include "openai/reasoning.h"
#include "openai/tools.h"

namespace qnn_llama {
namespace {

constexpr int32_t kTextMaxTokens = 16;  // OpenAI's default for a text request

std::optional<int> read_logprobs(const Fields& fields) {
  const int top = fields.whole("top_logprobs", 0, 0, Logprobs::kMaxTop);
  if (const Json* count = fields.find("logprobs"); count && count->is_number()) {  // as for text
    const int most = std::max(top, fields.whole("logprobs", 0, 0, Logprobs::kMaxTop));
    return most > 0 ? std::optional(most) : std::nullopt;
  }
  if (fields.boolean("logprobs", false)) return top;
  if (top > 0) Fields::refuse("top_logprobs", "needs logprobs", "set 'logprobs' to true");
  return std::nullopt;
}

void read_history_keys(const Fields& fields, ChatRequest& request) {
  request.continues = fields.boolean("continue_final_message", false);
  request.wants_reply = fields.boolean("add_generation_prompt", true) || request.continues;
  if (!fields.find("truncation")) return;
  const std::string& truncation = fields.string("truncation");
  if (truncation != "auto" && truncation != "disabled") {
    Fields::refuse("truncation", cat("is '", truncation.substr(0, 80), "'"),
                   "use auto or disabled");
  }
  request.truncates = truncation == "auto";
}

TextRequest::Prompt read_prompt(const Json& json, int vocab_size) {
  if (json.is_string()) return {json.string(), {}, {}};
  if (!json.is_array()) {
    Fields::refuse("prompt", "is neither a string, a list of token ids, nor a list of those");
  }
  std::vector<int32_t> ids;
  for (const Json& id : json.array()) {
    if (!id.is_integer() || id.number() < 0 || id.number() >= vocab_size) {
      Fields::refuse("prompt", "has an item that is not one of the model's token ids",
                     cat("use ids from 0 to ", vocab_size - 1));
    }
    ids.push_back(static_cast<int32_t>(id.number()));
  }
  return {std::nullopt, std::move(ids), {}};
}

}  // namespace

Json parse_request(std::string_view text) {
  if (text.size() > RequestSettings::kMaxBytes) {
    throw Error(Code::kTooLong,
                cat("the request has ", text.size(), " bytes, and the limit is ",
                    RequestSettings::kMaxBytes >> 20, " MiB"),
                "shorten it");
  }
  try {
    return Json::parse(utf8::repaired(text), Code::kInvalidArgument);
  } catch (const Error& error) {
    Fields::refuse("", cat("is ", error.cause()));
  }
}

ChatRequest ChatRequest::read(const Json& json, const ModelDefaults& model) {
  ChatRequest request;
  // clang-format off
  const Fields fields(request.ignored_keys, json, "",
      with_setting_keys(with_reasoning_keys(
          {"messages", "continue_final_message", "add_generation_prompt", "truncation",
           "tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs",
           "response_format", "format", "json_schema", "guided_json", "structured_outputs"})),
      {{"modalities", R"(["text"])"}, {"audio"}, {"web_search_options"}, {"functions"},
       {"grammar"}, {"guided_grammar"}, {"guided_regex"},
       {"guided_choice"}});
  // clang-format on

  request.messages = read_messages(fields);
  read_history_keys(fields, request);
  request.tools = read_tools(fields, request.rules);
  read_response_format(fields, request.rules);
  const Reasoning reasoning = read_reasoning(fields);
  request.thinking = reasoning.wanted;
  request.thinking_key = reasoning.place;
  request.thinking_budget = reasoning.budget;
  request.top_logprobs = read_logprobs(fields);
  read_settings(fields, model, request);
  request.rules.schema_owner = request.client;
  return request;
}

TextRequest TextRequest::read(const Json& json, const ModelDefaults& model) {
  TextRequest request;
  // clang-format off
  const Fields fields(request.ignored_keys, json, "",
      with_setting_keys({"prompt", "echo", "logprobs", "best_of"}),
      {{"suffix"}, {"response_format", R"({"type":"text"})"}, {"json_schema"},
       {"guided_json"}, {"structured_outputs"}, {"grammar"}, {"guided_grammar"},
       {"guided_regex"}, {"guided_choice"}});
  // clang-format on

  const Json& prompt = fields["prompt"];
  if (prompt.is_array() && !prompt.array().empty() && !prompt.array()[0].is_number()) {
    for (const Json& item : fields.list("prompt", kMaxPrompts)) {
      request.prompts.push_back(read_prompt(item, model.vocab_size));
    }
  } else {
    request.prompts.push_back(read_prompt(prompt, model.vocab_size));
  }
  request.echo = fields.boolean("echo", false);
  request.max_tokens = kTextMaxTokens;
  if (fields.find("logprobs")) {
    request.top_logprobs = fields.whole("logprobs", 0, 0, Logprobs::kMaxTop);
  }
  read_settings(fields, model, request);
  if (fields.whole("best_of", 1, 1) > request.choices) {
    Fields::refuse("best_of", "is above 'n', which is not supported", "leave it out");
  }
  return request;
}

}  // namespace qnn_llama

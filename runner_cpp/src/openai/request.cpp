#include "openai/request.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/utf8.h"
#include "generate/logprobs.h"
#include "openai/fields.h"
#include "openai/messages.h"

namespace qnn_llama {
namespace {

constexpr int32_t kTextMaxTokens = 16;  // OpenAI's default for a text request

// From its text, since a double holds only 53 bits. A negative seed wraps around.
uint64_t read_seed(const Json& seed) {
  const std::string text = seed.text();
  const bool negative = text[0] == '-';
  uint64_t value = 0;
  if (!seed.is_integer() ||
      std::from_chars(text.data() + negative, text.data() + text.size(), value).ec != std::errc()) {
    Fields::refuse("seed", "is not a whole number of 64 bits");
  }
  return negative ? -value : value;
}

qnn_llama_sampling read_sampling(const Fields& fields, qnn_llama_sampling s) {
  using Float = std::numeric_limits<float>;
  s.temperature = fields.real("temperature", s.temperature, 0, Float::max());
  s.top_k = fields.whole("top_k", s.top_k, 0);
  s.top_p = fields.real("top_p", s.top_p, 0, 1);
  s.min_p = fields.real("min_p", s.min_p, 0, 1);
  s.repetition_penalty =
      fields.real("repetition_penalty", s.repetition_penalty, Float::min(), Float::max());
  if (const Json* seed = fields.find("seed")) s.seed = read_seed(*seed);
  return s;
}

std::vector<std::string> read_stops(const Fields& fields) {
  const Json* given = fields.find("stop");
  if (!given) return {};
  std::vector<std::string> stops;
  for (const Json& stop : given->is_string() ? std::vector<Json>(1, *given)
                                             : fields.list("stop", RequestSettings::kMaxStops)) {
    if (!stop.is_string() || stop.string().empty() ||
        stop.string().find('\0') != std::string::npos) {
      Fields::refuse("stop", "has an item that is no string, is empty or holds a NUL");
    }
    stops.push_back(stop.string());
  }
  return stops;
}

std::optional<int> read_logprobs(const Fields& fields) {
  const int top = fields.whole("top_logprobs", 0, 0, Logprobs::kMaxTop);
  if (fields.boolean("logprobs", false)) return top;
  if (top > 0) Fields::refuse("top_logprobs", "needs logprobs", "set 'logprobs' to true");
  return std::nullopt;
}

void read_response_format(const Json& json, ReplyRules& rules) {
  const Fields format(json, "response_format", {"type", "json_schema"});
  const std::string& type = format.string("type");
  if (type == "json_schema") {
    const Fields named(format["json_schema"], format.place("json_schema"),
                       {"name", "description", "schema", "strict"});
    rules.content = ReplyRules::Content::kSchema;
    rules.schema = named["schema"];
    rules.strict = named.boolean("strict", false);
  } else if (format.find("json_schema") || (type != "text" && type != "json_object")) {
    Fields::refuse(format.place("type"), cat("is '", type.substr(0, 80), "'"),
                   "use json_schema with a schema, and else text or json_object");
  } else if (type == "json_object") {
    rules.content = ReplyRules::Content::kJsonObject;
  }
}

bool has_tool(const ReplyRules& rules, const std::string& name) {
  return std::any_of(rules.tools.begin(), rules.tools.end(),
                     [&](const ReplyRules::Tool& tool) { return tool.name == name; });
}

void read_tools(const Fields& fields, ReplyRules& rules) {
  for (const Json& item : fields.list("tools", ChatRequest::kMaxTools)) {
    const Fields tool(item, fields.place("tools", rules.tools.size()), {"type", "function"},
                      {{"custom"}});
    tool.expect("type", "function");
    const Fields function(tool["function"], tool.place("function"),
                          {"name", "description", "parameters", "strict"});
    const std::string& name = function.string("name");
    if (name.empty() || has_tool(rules, name)) {
      Fields::refuse(function.place("name"), "is empty or taken", "give each tool its own name");
    }
    const Json* parameters = function.find("parameters");
    rules.tools.push_back(
        {name, parameters ? *parameters : Json(), function.boolean("strict", false)});
  }
}

void read_tool_choice(const Json& json, ReplyRules& rules) {
  using Choice = ReplyRules::ToolChoice;
  if (!json.is_string()) {
    const Fields choice(json, "tool_choice", {"type", "function"}, {{"custom"}, {"allowed_tools"}});
    choice.expect("type", "function");
    const Fields function(choice["function"], choice.place("function"), {"name"});
    rules.tool_choice = Choice::kNamed;
    rules.tool_name = function.string("name");
    if (!has_tool(rules, rules.tool_name)) {
      Fields::refuse("tool_choice", cat("names '", rules.tool_name.substr(0, 80), "'"),
                     "name one of 'tools'");
    }
  } else if (json.string() == "required") {
    if (rules.tools.empty()) Fields::refuse("tool_choice", "requires a call", "give 'tools'");
    rules.tool_choice = Choice::kRequired;
  } else if (json.string() == "none") {
    rules.tool_choice = Choice::kNone;
  } else if (json.string() != "auto") {
    Fields::refuse("tool_choice", cat("is '", json.string().substr(0, 80), "'"),
                   R"(use none, auto, required or {"type":"function","function":{"name":...}})");
  }
}

std::string read_client(const Fields& fields) {
  Json labels = Json::object({});
  for (const char* key : {"user", "safety_identifier", "prompt_cache_key"}) {
    if (const Json* label = fields.find(key)) labels.set(key, *label);
  }
  return labels.members().empty() ? "" : labels.text();
}

// The keys that mean the same in both kinds of request.
void read_settings(const Fields& fields, const qnn_llama_sampling& defaults,
                   RequestSettings& request) {
  request.sampling = read_sampling(fields, defaults);
  request.penalties = {fields.real("presence_penalty", 0, -2, 2),
                       fields.real("frequency_penalty", 0, -2, 2)};
  request.stops = read_stops(fields);
  request.client = read_client(fields);
  if (fields.find("model")) request.model = fields.string("model");
  fields.boolean("stream", false);  // only checked: a front end acts on it, by giving a callback
  if (const Json* given = fields.find("stream_options")) {
    const Fields options(*given, "stream_options", {"include_usage"},
                         {{"include_obfuscation", "false"}});
    request.stream_usage = options.boolean("include_usage", false);
  }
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

ChatRequest ChatRequest::read(const Json& json, const qnn_llama_sampling& defaults) {
  // clang-format off
  const Fields fields(json, "",
      {"messages", "tools", "tool_choice", "parallel_tool_calls", "response_format",
       "chat_template_kwargs", "max_tokens", "max_completion_tokens", "stop", "temperature",
       "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
       "seed", "logprobs", "top_logprobs", "stream", "stream_options", "model",
       "user", "safety_identifier", "prompt_cache_key", "metadata", "truncation",
       "continue_final_message", "add_generation_prompt"},
      {{"n", "1"}, {"logit_bias", "{}"}, {"store", "false"}, {"modalities", R"(["text"])"},
       {"service_tier", R"("auto")"}, {"audio"}, {"prediction"}, {"reasoning_effort"},
       {"verbosity"}, {"web_search_options"}, {"prompt_cache_retention"}, {"functions"},
       {"function_call"}, {"moderation"}, {"prompt_cache_options"}});
  // clang-format on

  ChatRequest request;
  request.messages = read_messages(fields);
  ReplyRules& rules = request.rules;
  if (fields.find("tools")) read_tools(fields, rules);
  if (!rules.tools.empty()) request.tools = fields["tools"];
  if (const Json* choice = fields.find("tool_choice")) read_tool_choice(*choice, rules);
  rules.parallel = fields.boolean("parallel_tool_calls", true);
  if (const Json* format = fields.find("response_format")) read_response_format(*format, rules);
  if (const Json* given = fields.find("chat_template_kwargs")) {
    const Fields options(*given, "chat_template_kwargs", {"enable_thinking"});
    if (options.find("enable_thinking"))
      request.thinking = options.boolean("enable_thinking", true);
  }

  request.continues = fields.boolean("continue_final_message", false);
  if (fields.find("truncation")) request.truncates = fields.string("truncation") == "auto";
  request.max_tokens = fields.whole("max_completion_tokens", fields.whole("max_tokens", -1, 0), 0);
  request.top_logprobs = read_logprobs(fields);
  read_settings(fields, defaults, request);
  rules.schema_owner = request.client;
  return request;
}

TextRequest TextRequest::read(const Json& json, const qnn_llama_sampling& defaults,
                              int vocab_size) {
  // clang-format off
  const Fields fields(json, "",
      {"prompt", "echo", "max_tokens", "stop", "temperature", "top_k", "top_p", "min_p",
       "repetition_penalty", "presence_penalty", "frequency_penalty", "seed", "logprobs", "stream",
       "stream_options", "model", "user", "safety_identifier", "prompt_cache_key"},
      {{"n", "1"}, {"best_of", "1"}, {"logit_bias", "{}"}, {"suffix", R"("")"}});
  // clang-format on

  TextRequest request;
  const Json& prompt = fields["prompt"];
  if (prompt.is_array() && !prompt.array().empty() && !prompt.array()[0].is_number()) {
    for (const Json& item : fields.list("prompt", kMaxPrompts)) {
      request.prompts.push_back(read_prompt(item, vocab_size));
    }
  } else {
    request.prompts.push_back(read_prompt(prompt, vocab_size));
  }
  request.echo = fields.boolean("echo", false);
  request.max_tokens = fields.whole("max_tokens", kTextMaxTokens, 0);
  if (fields.find("logprobs")) {
    request.top_logprobs = fields.whole("logprobs", 0, 0, Logprobs::kMaxTop);
  }
  read_settings(fields, defaults, request);
  return request;
}

}  // namespace qnn_llama

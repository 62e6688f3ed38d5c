#include "responses/request.h"

#include <algorithm>
#include <utility>

#include "responses/input.h"

namespace qnn_llama {
namespace {

constexpr char kOnlyFunctions[] = "offer the tool as a function, and run it yourself";

// The members of `object` that have these keys, and are not null.
Json pick(const Json& object, const Fields::Keys& keys) {
  Json result = Json::object({});
  for (const std::string_view key : keys) {
    if (const Json* value = object.find(key)) result.set(std::string(key), *value);
  }
  return result;
}

void refuse_unsupported(const Json& json) {
  for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
    if (!json.find(key) || json[key].text() == R"("")") continue;
    Fields::refuse(key, "is not supported, since nothing is stored",
                   "leave it out, and send the whole conversation as 'input'");
  }
  if (json.find("background") && json["background"].text() != "false") {
    Fields::refuse("background", "is not supported, since nothing is stored", "leave it out");
  }
  if (json.find("n") && json["n"].text() != "1") {
    Fields::refuse("n", "is not supported, since a response has no choices", "leave it out");
  }
}

// The type of a tool or a choice, if it is one that only OpenAI's own servers can run.
const std::string* built_in_type(const Json& tool) {
  const Json* type = tool.is_object() ? tool.find("type") : nullptr;
  return type && type->is_string() && type->string() != "function" ? &type->string() : nullptr;
}

// A model may always answer without a tool, so a built-in one is only left out.
void read_tools(const Fields& fields, ResponsesRequest& request) {
  const Fields::Keys function_keys = {"name", "description", "parameters", "strict"};
  Json tools = Json::array({}), offered = Json::array({});
  for (size_t i = 0; i < fields.list("tools").size(); ++i) {
    if (const std::string* type = built_in_type(fields.list("tools")[i])) {
      request.ignored_keys.add(cat("tools[].", type->substr(0, 80)));
      continue;
    }
    const Fields tool =
        fields.item("tools", i, {"type", "name", "description", "parameters", "strict"});
    tool.string("name");  // both are checked here, where the error has this format's place
    tool.boolean("strict", false);
    tools.push_back(
        Json::object({{"type", "function"}, {"function", pick(tool.json(), function_keys)}}));
    offered.push_back(tool.json());
  }
  const Json* choice = fields.find("tool_choice");
  const bool required = choice && choice->is_string() && choice->string() == "required";
  if (required && tools.array().empty() && !fields.list("tools").empty()) {
    Fields::refuse("tool_choice", "requires a call, and 'tools' has only built-in tools",
                   kOnlyFunctions);
  }
  request.chat.set("tools", std::move(tools));
  request.settings.set("tools", std::move(offered));
}

// A chat request takes a word and a named function as they are.
Json read_tool_choice(const Fields& fields) {
  const std::string* type = built_in_type(fields["tool_choice"]);
  if (!type) return fields["tool_choice"];
  if (*type != "allowed_tools") {
    Fields::refuse("tool_choice.type",
                   cat("is '", type->substr(0, 80), "', which is not supported"), kOnlyFunctions);
  }
  const Fields choice = fields.object("tool_choice", {"type", "mode", "tools"});
  Json functions = Json::array({});
  for (const Json& tool : choice.list("tools")) {
    if (!built_in_type(tool)) functions.push_back(tool);
  }
  if (functions.array().empty() && choice.string("mode") == "required") {
    Fields::refuse("tool_choice", "requires a call, and allows no function", kOnlyFunctions);
  }
  const Json allowed = Json::object({{"mode", choice.string("mode")}, {"tools", functions}});
  return Json::object({{"type", "allowed_tools"}, {"allowed_tools", allowed}});
}

Json read_format(const Fields& text) {
  const Fields format = text.object("format", {"type", "name", "description", "schema", "strict"});
  const std::string& type = format.string("type");
  if (type == "text" || type == "json_object") return Json::object({{"type", type}});
  if (type != "json_schema") {
    Fields::refuse(format.place("type"), cat("is '", type.substr(0, 80), "'"),
                   "use text, json_object or json_schema");
  }
  const Json schema =
      Json::object({{"schema", format["schema"]}, {"strict", format.boolean("strict", false)}});
  return Json::object({{"type", type}, {"json_schema", schema}});
}

bool includes_logprobs(const Fields& fields) {
  const auto names_them = [](const Json& item) {
    return item.is_string() && item.string() == "message.output_text.logprobs";
  };
  if (!fields.find("include")) return false;
  return std::any_of(fields.list("include").begin(), fields.list("include").end(), names_them);
}

// There is no model to shorten the reasoning, so a summary is all of it.
void read_summary(ResponsesRequest& request) {
  const Json* given = request.chat.find("reasoning");
  if (!given || !given->is_object()) return;
  Json reasoning = *given;
  for (const char* key : {"summary", "generate_summary"}) {
    request.summarizes |= reasoning.find(key) != nullptr;
    reasoning.erase(key);
  }
  request.chat.set("reasoning", std::move(reasoning));
}

Json settings_of(const Json& json) {
  Json settings = Json::object({
      {"instructions", Json()},
      {"max_output_tokens", Json()},
      {"metadata", Json::object({})},
      {"parallel_tool_calls", true},
      {"reasoning", Json()},
      {"temperature", Json()},
      {"text", Json::object({{"format", Json::object({{"type", "text"}})}})},
      {"tool_choice", "auto"},
      {"top_p", Json()},
      {"truncation", Json()},
  });
  for (const Json& given : json.members()) {
    if (!given.is_null() && settings.member(given.key())) settings.set(given.key(), given);
  }
  settings.set("tools", Json::array({}));
  settings.set("store", false);
  return settings;
}

}  // namespace

ResponsesRequest ResponsesRequest::read(const Json& json) {
  refuse_unsupported(json);
  // Only these keys are read here. The chat request reads the others, or lists them as ignored.
  const Fields::Keys keys = {"input", "instructions", "tools", "tool_choice", "text", "include"};
  const Json own = pick(json, keys);
  ResponsesRequest request{json, settings_of(json), false, {}};
  const Fields fields(request.ignored_keys, own, "", keys);
  for (const std::string_view key : keys) request.chat.erase(key);

  request.chat.set("messages", read_input(fields));
  if (fields.find("tools")) read_tools(fields, request);
  if (fields.find("tool_choice")) request.chat.set("tool_choice", read_tool_choice(fields));
  if (fields.find("text")) {
    const Fields text = fields.object("text", {"format"});
    if (text.find("format")) request.chat.set("response_format", read_format(text));
  }
  const bool has_top = json.find("top_logprobs") && json["top_logprobs"].text() != "0";
  if (has_top || includes_logprobs(fields)) request.chat.set("logprobs", true);
  read_summary(request);
  return request;
}

}  // namespace qnn_llama

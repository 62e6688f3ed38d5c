#include "openai/tools.h"

#include <algorithm>

namespace qnn_llama {
namespace {

using Choice = ReplyRules::ToolChoice;
using Content = ReplyRules::Content;

constexpr size_t kMaxTools = 128;

const ReplyRules::Tool* find_tool(const std::vector<ReplyRules::Tool>& tools,
                                  const std::string& name) {
  const auto named = [&](const ReplyRules::Tool& tool) { return tool.name == name; };
  const auto found = std::find_if(tools.begin(), tools.end(), named);
  return found == tools.end() ? nullptr : &*found;
}

Json without_nulls(const Json& object) {
  Json::Members members;
  for (const Json& value : object.members()) {
    if (!value.is_null()) members.emplace_back(value.key(), value);
  }
  return Json::object(std::move(members));
}

Json read_tool(const Fields& tool, ReplyRules& rules) {
  tool.expect("type", "function");
  const Fields function = tool.object("function", {"name", "description", "parameters", "strict"});
  const std::string& name = function.string("name");
  if (name.empty() || find_tool(rules.tools, name)) {
    Fields::refuse(function.place("name"), "is empty or taken", "give each tool its own name");
  }
  const Json* parameters = function.find("parameters");
  rules.tools.push_back(
      {name, parameters ? *parameters : Json(), function.boolean("strict", false)});
  Json written = without_nulls(tool.json());
  written.set("function", without_nulls(function.json()));
  return written;
}

const ReplyRules::Tool& chosen_tool(const Fields& choice, const ReplyRules& rules) {
  choice.expect("type", "function");
  const std::string& name = choice.find("name")
                                ? choice.string("name")
                                : choice.object("function", {"name"}).string("name");
  if (const ReplyRules::Tool* tool = find_tool(rules.tools, name)) return *tool;
  Fields::refuse("tool_choice", cat("names '", name.substr(0, 80), "'"), "name one of 'tools'");
}

Choice read_mode(const std::string& mode) {
  if (mode == "none") return Choice::kNone;
  if (mode == "auto" || mode.empty()) return Choice::kAuto;
  if (mode == "required" || mode == "any") return Choice::kRequired;
  Fields::refuse("tool_choice", cat("is '", mode.substr(0, 80), "'"),
                 R"(use none, auto, required or {"type":"function","function":{"name":...}})");
}

// The model still sees all tools, and can call only these.
void read_allowed_tools(const Fields& allowed, ReplyRules& rules) {
  std::vector<ReplyRules::Tool> tools;
  for (size_t i = 0; i < allowed.list("tools").size(); ++i) {
    const auto& tool = chosen_tool(allowed.item("tools", i, {"type", "function", "name"}), rules);
    if (!find_tool(tools, tool.name)) tools.push_back(tool);
  }
  rules.tool_choice = tools.empty() ? Choice::kNone : read_mode(allowed.string("mode"));
  if (!tools.empty()) rules.tools = std::move(tools);
}

void read_tool_choice(const Fields& request, ReplyRules& rules) {
  const Json& given = request["tool_choice"];
  const bool is_typed_mode = given.is_object() && given.members().size() == 1 && given.find("type");
  if (given.is_string() || is_typed_mode) {
    rules.tool_choice = read_mode(
        is_typed_mode ? request.object("tool_choice", {"type"}).string("type") : given.string());
    if (rules.tool_choice == Choice::kRequired && rules.tools.empty()) {
      Fields::refuse("tool_choice", "requires a call", "give 'tools'");
    }
    return;
  }
  const Fields choice =
      request.object("tool_choice", {"type", "function", "name", "allowed_tools"});
  if (choice.find("allowed_tools")) {
    return read_allowed_tools(choice.object("allowed_tools", {"mode", "tools"}), rules);
  }
  rules.tool_name = chosen_tool(choice, rules).name;
  rules.tool_choice = Choice::kNamed;
}

void set_schema(const Json& schema, ReplyRules& rules) {
  rules.content = Content::kSchema;
  rules.schema = schema;
}

// A schema, one in a string, or "json" for any object.
void read_bare_schema(const Fields& fields, std::string_view key, ReplyRules& rules) {
  if (!fields[key].is_string()) return set_schema(fields[key], rules);
  const std::string& text = fields.string(key);
  if (text == "json") rules.content = Content::kJsonObject;
  if (text == "json" || text.empty()) return;
  try {
    set_schema(Json::parse(text), rules);
  } catch (const Error& error) {
    Fields::refuse(fields.place(key), cat("holds ", error.cause()));
  }
}

}  // namespace

Json read_tools(const Fields& request, ReplyRules& rules) {
  std::vector<Json> tools;
  const size_t count = request.find("tools") ? request.list("tools", kMaxTools).size() : 0;
  for (size_t i = 0; i < count; ++i) {
    tools.push_back(read_tool(request.item("tools", i, {"type", "function"}), rules));
  }
  if (request.find("tool_choice")) read_tool_choice(request, rules);
  rules.parallel = request.boolean("parallel_tool_calls", true);
  return tools.empty() ? Json() : Json::array(std::move(tools));
}

void read_response_format(const Fields& request, ReplyRules& rules) {
  if (request.find("structured_outputs")) {
    const Fields outputs = request.object("structured_outputs", {"json", "json_object"},
                                          {{"regex"}, {"choice"}, {"grammar"}, {"structural_tag"}});
    if (outputs.boolean("json_object", false)) rules.content = Content::kJsonObject;
    if (outputs.find("json")) read_bare_schema(outputs, "json", rules);
  }
  for (const char* key : {"format", "json_schema", "guided_json"}) {
    if (request.find(key)) read_bare_schema(request, key, rules);
  }
  if (!request.find("response_format")) return;

  const Fields format = request.object("response_format", {"type", "json_schema", "schema"});
  if (format.json().members().empty()) return;
  const std::string& type = format.string("type");
  if (type != "text" && type != "json_object" && type != "json_schema") {
    Fields::refuse(format.place("type"), cat("is '", type.substr(0, 80), "'"),
                   "use text, json_object or json_schema");
  }
  if (type == "text") return;
  if (format.find("schema")) return set_schema(format["schema"], rules);
  if (type == "json_schema" || format.find("json_schema")) {
    const Fields named = format.object("json_schema", {"name", "description", "schema", "strict"});
    set_schema(named["schema"], rules);
    rules.strict = named.boolean("strict", false);
  } else if (rules.content == Content::kFree) {
    rules.content = Content::kJsonObject;
  }
}

}  // namespace qnn_llama

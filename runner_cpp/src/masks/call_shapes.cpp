#include "masks/call_shapes.h"

#include <utility>

#include "base/error.h"

namespace qnn_llama::schema {
namespace {

using Property = Shape::Property;

Node add_arguments(Schema& schema, const ReplyRules::Tool& tool) {
  const Json empty = Json::object({{"additionalProperties", false}});
  const Node node =
      schema.add(tool.parameters.is_null() ? empty : tool.parameters,
                 cat("the schema of the tool '", tool.name, "'"), {tool.strict, true});
  if (schema.depth(node) < kMaxDepth) return node;  // the call adds a level
  throw Error(Code::kInvalidArgument,
              cat("the required arguments of the tool '", tool.name, "' nest too deep"),
              cat("nest them less than ", kMaxDepth, " deep"));
}

// An object with these keys, in this order.
Shape call_of(std::vector<Property> properties) {
  Shape call(Shape::kObject);
  call.is_call = true;
  call.properties = std::move(properties);
  return call;
}

// Keys of patterns may come in any order.
Node add_loose_call(Schema& schema, const std::vector<const ReplyRules::Tool*>& tools) {
  Json keys = Json::parse(R"({"^(arguments|parameters)$": {"type": ["object", "string"]},
      "^type$": {"const": "function"}, "^id$": {"type": "string"}, "^function$": {"$ref": "#"}})");
  Json names = Json::array({});
  for (const ReplyRules::Tool* tool : tools) names.push_back(tool->name);
  keys.set("^name$", Json::object({{"enum", names}}));
  const Json call = Json::object(
      {{"type", "object"}, {"patternProperties", keys}, {"additionalProperties", false}});
  return schema.add(call, "the names of the tools", {});
}

}  // namespace

std::vector<const ReplyRules::Tool*> callable_tools(const ReplyRules& rules) {
  std::vector<const ReplyRules::Tool*> tools;
  const bool any = rules.tool_choice != ReplyRules::ToolChoice::kNamed;
  for (const ReplyRules::Tool& tool : rules.tools) {
    if (any || tool.name == rules.tool_name) tools.push_back(&tool);
  }
  if (!tools.empty()) return tools;
  throw Error(Code::kInvalidArgument,
              cat("tool_choice names '", rules.tool_name, "', which is not among the tools"),
              "name one of the request's tools");
}

CallRules add_calls(Schema& schema, const std::vector<const ReplyRules::Tool*>& tools,
                    const ToolFormat& format) {
  const bool is_json = format.syntax == CallSyntax::kObject || format.syntax == CallSyntax::kList;
  const Word own_key = is_json ? to_word(format.arguments_key) : U"arguments";
  // Llama may write a type before the name, and Mistral an id after the arguments.
  const Property type{U"type", schema.add({{Shape::kConstant, U"function"}}), true};
  Shape short_text(Shape::kString);
  short_text.max = 40;
  const Property id{U"id", schema.add({short_text}), false};

  std::vector<Shape> marked, unmarked, name_last;
  for (const ReplyRules::Tool* tool : tools) {
    const Property name{U"name", schema.add({{Shape::kConstant, to_word(tool->name)}}), true};
    const Node arguments = add_arguments(schema, *tool);
    const Property own{own_key, arguments, true};
    marked.push_back(format.syntax == CallSyntax::kList ? call_of({name, own, id})
                                                        : call_of({name, own}));
    for (const char32_t* key : {U"arguments", U"parameters"}) {
      const Property given{key, arguments, true};
      unmarked.push_back(call_of({name, given, id}));
      unmarked.push_back(call_of({type, name, given}));
      name_last.push_back(call_of({given, name}));
    }
  }
  CallRules rules;
  rules.schema = &schema;
  rules.marked = schema.add(std::move(marked));
  rules.unmarked = schema.add(unmarked);
  unmarked.insert(unmarked.end(), name_last.begin(), name_last.end());
  rules.name_first_or_last = schema.add(std::move(unmarked));
  rules.loose = add_loose_call(schema, tools);
  return rules;
}

}  // namespace qnn_llama::schema

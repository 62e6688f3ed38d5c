#include "prompt/tool_format.h"

#include <utility>

#include "base/error.h"

namespace qnn_llama {
namespace {

CallSyntax read_syntax(const Json* name) {
  constexpr std::pair<std::string_view, CallSyntax> kNames[] = {{"object", CallSyntax::kObject},
                                                                {"list", CallSyntax::kList},
                                                                {"named", CallSyntax::kNamed},
                                                                {"tags", CallSyntax::kTags}};
  if (!name) return CallSyntax::kObject;  // as in every file of format 2
  for (const auto& [text, syntax] : kNames) {
    if (name->string() == text) return syntax;
  }
  throw Error(Code::kBadFile, "the 'syntax' of tool calls is unknown");
}

}  // namespace

ToolFormat ToolFormat::read(const Json& json) {
  const ToolFormat format{json["open"].string(), json["close"].string(),
                          json["arguments_key"].string(), json["parallel"].boolean(),
                          read_syntax(json.find("syntax"))};
  if (format.arguments_key.empty()) throw Error(Code::kBadFile, "'arguments_key' is empty");
  if (format.open.empty() && format.syntax != CallSyntax::kObject) {
    throw Error(Code::kBadFile, "'open' is empty");
  }
  return format;
}

bool ToolFormat::is_in_mark(std::string_view token) const {
  const auto holds = [token](const std::string& mark) { return mark.find(token) != mark.npos; };
  return holds(open) || holds(close) || (syntax == CallSyntax::kNamed && holds(arguments_key));
}

}  // namespace qnn_llama

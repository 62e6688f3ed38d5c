#include "prompt/forgotten_calls.h"

#include <algorithm>
#include <string>
#include <vector>

#include "jinja/builtins.h"

namespace qnn_llama {
namespace {

// With the spaces of Python's json.dumps, as in the model's training.
std::string call_text(const Json& name, const Json& arguments, const ToolFormat& format) {
  const Json call = Json::object({{"name", name}, {format.arguments_key, arguments}});
  const jinja::Value value = jinja::Value::of_json(call, jinja::Source::kTrusted);
  return jinja::to_json({{value}, {}}).text().utf8();
}

std::vector<std::string> calls_in(std::string_view content, const ToolFormat& format) {
  std::vector<std::string> calls;
  for (size_t open = content.find(format.open); open != content.npos;) {
    const size_t begin = open + format.open.size();
    open = content.find(format.open, begin);
    const std::string_view rest = content.substr(begin, open - begin);
    try {
      const Json call = Json::parse(rest.substr(0, rest.find(format.close)));
      calls.push_back(call_text(call["name"], call[format.arguments_key], format));
    } catch (const Error&) {
      continue;  // the content only mentions the mark, or holds a broken call
    }
  }
  return calls;
}

}  // namespace

Json with_calls_in_content(Json message, const ToolFormat& format) {
  const Json* calls = message.find("tool_calls");
  if (!calls) return message;
  std::string content = message.find("content") ? message["content"].string() : "";
  const std::vector<std::string> present = calls_in(content, format);
  for (const Json& call : calls->array()) {
    const Json& function = call["function"];
    const std::string text = call_text(function["name"], function["arguments"], format);
    if (std::count(present.begin(), present.end(), text)) continue;
    content += cat(content.empty() ? "" : "\n", format.open, "\n", text, "\n", format.close);
  }
  message.set("content", std::move(content));
  return message;
}

}  // namespace qnn_llama

// How a model writes its tool calls.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/json.h"

namespace qnn_llama {

enum class CallSyntax : uint8_t {
  kObject,    // {"name": "f", "arguments": {"x": 1}}
  kList,      // [{"name": "f", "arguments": {"x": 1}}, ...]
  kNamed,     // f[ARGS]{"x": 1}
  kTags,      // <function=f><parameter=x>1</parameter></function>
  kPython,    // [f(x=1), ...]
  kUnmarked,  // an object, a list or Python, in a Markdown fence or not
};

// A call is `open`, the call in its syntax, and `close`. White space may stand between these.
// With no `open`, the whole reply is the call.
struct ToolFormat {
  // Reads the manifest's `text.chat.tools`, and throws Error if it is malformed.
  static ToolFormat read(const Json& json);

  // Whether a token with this text is one of the marks, or a part of one.
  bool is_in_mark(std::string_view token) const;

  std::string open, close;
  std::string arguments_key;  // for kNamed, the mark between the name and the arguments
  bool parallel;              // whether one reply may hold several calls
  CallSyntax syntax = CallSyntax::kObject;
};

}  // namespace qnn_llama

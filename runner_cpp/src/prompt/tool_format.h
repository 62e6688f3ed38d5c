// How a model writes its tool calls.
#pragma once

#include <string>

#include "base/json.h"

namespace qnn_llama {

// How the model writes a tool call: `open`, a JSON object with "name" and `arguments_key`, and
// `close`. White space may stand between these. With no `open`, the whole reply is the object.
struct ToolFormat {
  // Reads the manifest's `text.chat.tools`, and throws Error if it is malformed.
  static ToolFormat read(const Json& json);

  std::string open, close, arguments_key;
  bool parallel;  // whether one reply may hold several calls
};

}  // namespace qnn_llama

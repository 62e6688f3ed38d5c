#include "prompt/tool_format.h"

#include "base/error.h"

namespace qnn_llama {

ToolFormat ToolFormat::read(const Json& json) {
  const std::string& key = json["arguments_key"].string();
  if (key.empty()) throw Error(Code::kBadFile, "'arguments_key' is empty");
  return {json["open"].string(), json["close"].string(), key, json["parallel"].boolean()};
}

}  // namespace qnn_llama

// What a reply may be. See docs/schemas.md.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "prompt/chat.h"

namespace qnn_llama {

// A reply is its thinking, if any, and then content or tool calls. Free content may also come
// before calls, and a call may end the thinking. Markers count by their text, whichever tokens
// spell them, control tokens included. Inside a call's JSON strings they are plain text.
struct ReplyRules {
  enum class Content { kFree, kJsonObject, kSchema };
  enum class ToolChoice { kNone, kAuto, kRequired, kNamed };
  struct Tool {
    std::string name;
    Json parameters;  // a schema; null for a tool that takes none
    bool strict = false;
  };

  // If set, the reply may open with thinking. Leave it unset where thinking is switched off.
  std::optional<ThinkingFormat> thinking;
  bool starts_in_thinking = false;  // the prompt ends after thinking->open
  std::string begun;                // the start of the answer, if the prompt ends with one

  Content content = Content::kFree;
  Json schema;  // for kSchema
  // Here and in a tool: a keyword that cannot be enforced is refused, and not just listed.
  bool strict = false;
  // A compiled schema is reused only for the same owner, since the timing would give it away.
  std::string schema_owner;

  std::vector<Tool> tools;  // without any, the fields below do not count
  ToolFormat tool_format{};
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string tool_name;  // for kNamed, which makes exactly one call
  bool parallel = true;   // several calls, if tool_format allows them too
};

}  // namespace qnn_llama

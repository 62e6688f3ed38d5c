// Reads what a chat request asks of its reply's form: its tools, and its response format.
#pragma once

#include "masks/rules.h"
#include "openai/fields.h"

namespace qnn_llama {

// Reads `tools`, `tool_choice` and `parallel_tool_calls` into the rules. Returns the tools as a
// chat template takes them, or null if there are none.
Json read_tools(const Fields& request, ReplyRules& rules);

// Reads `response_format`, or another server's spelling of it.
void read_response_format(const Fields& request, ReplyRules& rules);

}  // namespace qnn_llama

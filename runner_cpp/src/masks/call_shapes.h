// From a request's tools to the shapes of their calls.
#pragma once

#include <vector>

#include "masks/call_matcher.h"
#include "masks/rules.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

// Those that the tool choice leaves. Throws Error if it names none of them.
std::vector<const ReplyRules::Tool*> callable_tools(const ReplyRules& rules);

// Adds the calls of these tools to `schema`, and returns rules with their nodes.
CallRules add_calls(Schema& schema, const std::vector<const ReplyRules::Tool*>& tools,
                    const ToolFormat& format);

}  // namespace qnn_llama::schema

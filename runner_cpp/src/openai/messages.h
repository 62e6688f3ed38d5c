// From OpenAI's messages to those that a chat template takes.
#pragma once

#include "base/json.h"
#include "openai/fields.h"

namespace qnn_llama {

// Reads the request's `messages`. Content becomes one string, and a call's arguments an object,
// or a string if they are broken.
Json read_messages(const Fields& request);

// Whether a tool's result is its own data, and neither a string nor a list of a message's parts.
bool is_data(const Json& result);

}  // namespace qnn_llama

// From OpenAI's messages to those that a chat template takes.
#pragma once

#include "base/json.h"
#include "openai/fields.h"

namespace qnn_llama {

// Reads the request's `messages`. Content becomes one string, and a call's arguments an object,
// or a string if they are broken.
Json read_messages(const Fields& request);

}  // namespace qnn_llama

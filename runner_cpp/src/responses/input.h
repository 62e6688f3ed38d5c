// The conversation of a Responses request, as the messages of a chat request.
#pragma once

#include "base/json.h"
#include "openai/fields.h"

namespace qnn_llama {

// Reads `instructions` and `input`.
Json read_input(const Fields& request);

}  // namespace qnn_llama

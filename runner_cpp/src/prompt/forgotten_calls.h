// Keeps a model's own tool calls in its history, where its template leaves `tool_calls` out, as
// SmolLM3's does. Such a model expects them in `content`. Without them it meets a result that it
// never asked for, and calls the tool again.
#pragma once

#include "base/json.h"
#include "prompt/chat.h"

namespace qnn_llama {

// The message with its calls written after its content, as the model writes them. A call that the
// content holds already is not repeated. Needs a jinja::Rendering.
Json with_calls_in_content(Json message, const ToolFormat& format);

}  // namespace qnn_llama

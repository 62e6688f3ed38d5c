// Ends a prompt within its last message, where transformers' `continue_final_message` does. A tag
// after the message's content shows that place in the template's text.
#pragma once

#include "prompt/chat_layouts.h"

namespace qnn_llama {

// Throws Error unless the message is an assistant's, without calls.
void tag_begun_reply(Json& message);

// Throws Error if the template has left the tag out.
void cut_at_tag(ChatText& chat);

}  // namespace qnn_llama

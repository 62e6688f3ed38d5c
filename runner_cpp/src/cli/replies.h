// What the command prints of a chat completion, a text completion or a response.
#pragma once

#include <string>

#include "base/json.h"
#include "qnn_llama.h"

namespace qnn_llama {

// What a chunk or an event adds.
struct Delta {
  static Delta of(const Json& chunk);

  std::string reasoning, content;
  int choice = 0;
};

// A whole reply as plain output, without the last line break.
struct PlainReply {
  static PlainReply of(const Json& reply);

  std::string content;  // a line for each choice
  std::string calls;    // what follows the content: a line for each tool call
};

// The counts and timings, with no text and no ids.
qnn_llama_reply counts_of(const Json& reply);

}  // namespace qnn_llama

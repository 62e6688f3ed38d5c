// A request in the format of OpenAI's Responses API, as a chat request. See README.md.
#pragma once

#include "base/json.h"
#include "openai/fields.h"

namespace qnn_llama {

struct ResponsesRequest {
  // Throws an Error that names the key, for whatever is malformed or cannot be honoured.
  static ResponsesRequest read(const Json& json);

  Json chat;                 // has every key that needs no translation as it was given
  Json settings;             // those that a response repeats
  bool summarizes = false;   // the client looks for the reasoning in an item's `summary`
  IgnoredKeys ignored_keys;  // within the keys that were translated
};

}  // namespace qnn_llama

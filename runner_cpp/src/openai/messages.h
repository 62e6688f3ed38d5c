// From OpenAI's messages to those that a chat template takes.
#pragma once

#include "base/json.h"
#include "openai/fields.h"

namespace qnn_llama {

// Reads the request's `messages`. Content becomes one string, and a call's arguments an object.
Json read_messages(const Fields& request);

inline Json text_message(std::string_view role, std::string_view content) {
  return Json::object({{"role", role}, {"content", content}});
}

}  // namespace qnn_llama

// What the command adds to a chat request, and what it prints of the answer.
#pragma once

#include <string>

#include "base/error.h"
#include "base/json.h"
#include "cli/flags.h"
#include "qnn_llama.h"

namespace qnn_llama {

struct FlaggedRequest {
  // The flags fill in the settings that the request lacks. A malformed request stays as it is, for
  // the library to refuse.
  FlaggedRequest(const std::string& given, const Flags& flags);

  std::string text;
  bool stream = false;
};

// The text under `key` in a completion's message or a chunk's delta; empty if there is none. The
// content of a text completion is a line for each choice.
std::string text_of(const Json& reply, std::string_view key);
// The index of the choice that a chunk adds to.
int choice_of(const Json& chunk);
// What follows the content in plain output: a line for each tool call, without the last line break.
std::string call_lines(const Json& completion);
// The counts and timings, with no text and no ids.
qnn_llama_reply counts_of(const Json& completion);

// Whether only this request is at fault, so that the next may be answered.
inline bool is_bad_input(const Error& error) {
  const Code code = error.code();
  return code == Code::kInvalidArgument || code == Code::kTooLong || code == Code::kBadFile;
}
// In OpenAI's shape.
std::string error_line(const Error& error);

}  // namespace qnn_llama

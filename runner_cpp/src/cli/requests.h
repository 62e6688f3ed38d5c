// What the command adds to a request, and what it prints of a refusal.
#pragma once

#include <string>

#include "base/error.h"
#include "cli/flags.h"

namespace qnn_llama {

struct FlaggedRequest {
  // The flags fill in the settings that the request lacks. A malformed request stays as it is, for
  // the library to refuse.
  FlaggedRequest(const std::string& given, const Flags& flags);

  std::string text;
  bool stream = false;
};

// Whether only this request is at fault, so that the next may be answered.
inline bool is_bad_input(const Error& error) {
  const Code code = error.code();
  return code == Code::kInvalidArgument || code == Code::kTooLong || code == Code::kBadFile;
}
// In OpenAI's shape.
std::string error_line(const Error& error);

}  // namespace qnn_llama

// The one exception that the runner throws. The C API catches it and returns its code.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace qnn_llama {

// The values are those of `qnn_llama_status` in the public header.
enum class Code {
  kInvalidArgument = 1,  // the caller asked for something that cannot be
  kIo = 2,               // a file cannot be read or written
  kBadFile = 3,          // a file is damaged, or is not one of ours
  kIncompatible = 4,     // a sound file, but for another runner, chip or model
  kBackend = 5,          // QNN or ExecuTorch is missing or failed
  kTooLong = 6,          // the prompt does not fit the context
  kOutOfMemory = 7,
  kInternal = 8,
};

class Error : public std::runtime_error {
 public:
  // `cause` says what happened, `fix` what to do about it.
  Error(Code code, const std::string& cause, const std::string& fix = "")
      : std::runtime_error(fix.empty() ? cause : cause + "\n  fix: " + fix),
        code_(code),
        cause_(cause),
        fix_(fix) {}

  Code code() const { return code_; }
  const std::string& cause() const { return cause_; }
  const std::string& fix() const { return fix_; }

 private:
  Code code_;
  std::string cause_;
  std::string fix_;
};

// Joins the parts of a message: cat("needs ", 3, " tokens").
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // an app's locale may group digits
  (text << ... << parts);
  return text.str();
}

}  // namespace qnn_llama

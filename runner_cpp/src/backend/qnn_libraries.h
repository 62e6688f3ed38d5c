// Finding and loading Qualcomm's libraries, and checking that they can run a file.
#pragma once

#include <string>

#include "backend/qnn_api.h"
#include "file/manifest.h"

namespace qnn_llama {

// Off the Snapdragon, libQnnHtp.so is the emulator.
#if defined(__aarch64__)
constexpr bool kEmulated = false;
#else
constexpr bool kEmulated = true;
#endif

struct Qnn {
  const qnn::Htp& htp;
  const qnn::System& system;
};

// The libraries stay loaded. `name` is the model's, for messages.
Qnn load_qnn(const Target& target, const std::string& name);

// Throws unless `status` is success. The message is "cannot ACTION SUBJECT".
void check_qnn(qnn::Status status, const char* action, const std::string& subject);

// Throws for a version of one of QNN's structs that qnn_api.h does not describe.
[[noreturn]] void throw_unknown_version(const char* what, const std::string& version);

}  // namespace qnn_llama

// Finding and loading Qualcomm's libraries, and checking that they can run a file.
#pragma once

#include <string>

#include "model/manifest.h"

namespace qnn_llama {

// Off the Snapdragon, libQnnHtp.so is the emulator.
#if defined(__aarch64__)
constexpr bool kEmulated = false;
#else
constexpr bool kEmulated = true;
#endif

// The delegate opens the libraries by bare name, which finds those that this has loaded.
// `name` is the model's, for messages.
void load_qnn(const Target& target, const std::string& name);

}  // namespace qnn_llama

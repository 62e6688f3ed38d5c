// Chooses the repairs that a template needs for a history. README.md says how.
#pragma once

#include <functional>
#include <string>

#include "history/history.h"

namespace qnn_llama {

// Gives the template's text, and throws Error(Code::kInvalidArgument) if the template refuses.
using WriteHistory = std::function<std::string(const History&)>;

// The history in a form of which the template writes every message. It is unchanged if it has such
// a form already, or if no repair helps.
History repaired(History history, const WriteHistory& write);

}  // namespace qnn_llama

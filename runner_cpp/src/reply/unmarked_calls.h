// Checks calls that a model wrote without their marks, and so mostly without the masks.
#pragma once

#include <optional>
#include <string>

#include "masks/call_matcher.h"

namespace qnn_llama {

// The call that this JSON means, if that fits an offered tool once its keys are in order. The JSON
// fits CallRules::loose: it may be wrapped in "function", have its arguments in a string, or lack
// them.
std::optional<schema::CallText> read_unmarked_call(const std::string& json,
                                                   const schema::CallRules& rules);

}  // namespace qnn_llama

// Runs a template's tree as Jinja would, in the environment that transformers gives it.
#pragma once

#include <ctime>
#include <map>
#include <string_view>

#include "jinja/tree.h"

namespace qnn_llama::jinja {

inline constexpr int kMaxNesting = 256;  // of nodes as they run, through calls of macros too

using Variables = std::map<std::string_view, Value>;

// Needs a Rendering. `now` is what strftime_now prints.
Text evaluate(const Node& tree, Variables variables, const std::tm& now);

}  // namespace qnn_llama::jinja

// What --output and --dump-logits may replace. llm.deploy asks with --dry-run.
#pragma once

#include "cli/flags.h"

namespace qnn_llama {

// Throws Error if one of them names another file of the command, or a file of another kind.
void check_outputs(const Flags& flags);

// Throws Error if a file cannot be written, or if --save names a file that is no save.
void check_writable(const Flags& flags);

}  // namespace qnn_llama

// A file's graphs, loaded by ExecuTorch's runtime and its QNN delegate.
#pragma once

#include <memory>

#include "engine/program.h"
#include "model/model.h"
#include "qnn_llama.h"

namespace qnn_llama {

// Sessions on one model share one program, which has the options of the first and goes with the
// last.
std::shared_ptr<Program> open_program(const Model& model, const qnn_llama_options& options);

}  // namespace qnn_llama

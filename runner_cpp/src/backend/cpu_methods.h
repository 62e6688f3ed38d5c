// The methods of ops that have no rule for HTP. Only these need ExecuTorch: cpu_methods.cpp runs
// them, and no_executorch.cpp refuses them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "engine/program.h"
#include "file/methods.h"

namespace qnn_llama {

using LoadedMethods = std::map<std::string, std::unique_ptr<Method>>;

// Call it under lock_backend(), with at least one method. `program` is needed only during the call.
LoadedMethods load_cpu_methods(std::string_view program,
                               const std::map<std::string, CpuMethod>& methods);

// An address inside ExecuTorch's library, or null in a build without it.
const void* executorch_address();

}  // namespace qnn_llama

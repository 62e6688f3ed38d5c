// What each method of a file's ExecuTorch program does, read without ExecuTorch.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace qnn_llama {

// It runs the graph of its own name.
struct GraphMethod {
  std::string_view binary;  // QNN's, in the file
};

// It is the op qnn_llama::embedding.out alone.
struct EmbeddingMethod {
  size_t rows, width, tokens;
  size_t element_bytes;  // of the table
  float scale, zero_point;
};

// It needs ExecuTorch's runtime and kernels.
struct CpuMethod {
  std::vector<std::string> ops;
};

using Methods = std::map<std::string, std::variant<GraphMethod, EmbeddingMethod, CpuMethod>>;

// Throws Error(Code::kBadFile).
Methods read_methods(std::string_view program);

}  // namespace qnn_llama

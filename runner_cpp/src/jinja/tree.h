// A Jinja template as the tree that export stores. README.md describes the nodes.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "jinja/value.h"

namespace qnn_llama::jinja {

inline constexpr size_t kMaxNodes = 100'000;

enum class Op {
  kConstant,
  kDo,
  kIf,
  kFor,
  kBreak,
  kContinue,
  kSet,
  kScope,
  kCapture,
  kMacro,
  kName,
  kAttribute,
  kItem,
  kSlice,
  kList,
  kTuple,
  kDict,
  kNot,
  kOperate,
  kCall,
  kMethod,
  kFilter,
  kTest,
  kUnsupported,
};

// Immutable, so any number of threads may share one.
struct Node {
  // Throws Error(Code::kBadFile) unless each node is known and has as many parts as it needs.
  static Node read(const Json& json);

  const Node& operator[](size_t i) const { return parts[i]; }

  Op op = Op::kConstant;
  std::vector<Node> parts;
  Value value;       // of a constant
  std::string word;  // the same, if it is a string
};

}  // namespace qnn_llama::jinja

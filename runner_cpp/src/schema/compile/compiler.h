// From a JSON Schema's keywords to shapes.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

// A unit of work is about one pointer copied, or 16 bytes kept.
constexpr size_t kMaxWork = 4'000'000;

struct CompileOptions {
  bool is_arguments;
  // Without this, `oneOf` is as `anyOf`, and `not`, `if` and dependencies are left out. And a part
  // of the schema that no value fits takes any value of its type.
  bool exact;
  Automata& automata;
  size_t& work;  // the effort is added to it
};

struct TooManyAlternatives : Error {
  TooManyAlternatives()
      : Error(Code::kInvalidArgument, "it has too many alternatives",
              "use fewer tools, or fewer lists of anyOf, oneOf and enum that apply to one value") {}
};

// Appends the node of the values that fit `schema`, and then those of their parts. Returns a line
// for each part of it that is not enforced. Throws TooManyAlternatives beyond kMaxWork.
std::vector<std::string> compile(const Json& schema, const CompileOptions& options,
                                 std::vector<std::vector<Shape>>& nodes);

}  // namespace qnn_llama::schema

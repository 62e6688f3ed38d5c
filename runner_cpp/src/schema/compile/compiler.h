// From a JSON Schema's keywords to shapes.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

struct CompileOptions {
  bool is_arguments;
  // Without this, nothing is negated, so `oneOf` is as `anyOf`. And a part of the schema that no
  // value fits takes any value of its type.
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
// for each part of it that is not enforced. Throws TooManyAlternatives once the work passes a
// bound.
std::vector<std::string> compile(const Json& schema, const CompileOptions& options,
                                 std::vector<std::vector<Shape>>& nodes);

}  // namespace qnn_llama::schema

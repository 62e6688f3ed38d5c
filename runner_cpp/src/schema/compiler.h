// From a JSON Schema's keywords to shapes.
#pragma once

#include <cstddef>
#include <vector>

#include "base/json.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

// Appends the node of the values that fit both `schema` and `also`, and then those of their parts.
// Adds its effort to `work`, and throws Error when that passes a bound.
void compile(const Json& schema, const Json& also, std::vector<std::vector<Shape>>& nodes,
             size_t& work);

}  // namespace qnn_llama::schema

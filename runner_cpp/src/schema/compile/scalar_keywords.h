// Reads the keywords that hold no schema: types, bounds, counts, patterns and formats.
#pragma once

#include "base/json.h"
#include "schema/compile/clause.h"

namespace qnn_llama::schema {

Types type_of(const Json& value);
inline bool is_true(const Json* flag) { return flag && flag->is_bool() && flag->boolean(); }

// Adds `keyword`, a member of `schema`, to `clause`, and ignores one that constrains nothing.
// Throws an Error that says why, if it cannot be enforced.
void read_scalar_keyword(const Json& schema, const Json& keyword, Clause& clause);

}  // namespace qnn_llama::schema

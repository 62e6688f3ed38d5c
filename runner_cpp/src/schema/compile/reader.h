// Reads a JSON Schema of any draft, or of OpenAPI, into clauses.
#pragma once

#include "base/json.h"
#include "schema/compile/document.h"
#include "schema/compile/workspace.h"

namespace qnn_llama::schema {

// Returns the clause of `root`. What cannot be read becomes a gap of its clause, and a key that no
// draft defines is ignored.
const Clause* read_clauses(const Json& root, Document& document, Workspace& workspace);

}  // namespace qnn_llama::schema

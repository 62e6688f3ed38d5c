// Turns "does not fit this clause" into a choice of clauses, for `not`, `oneOf` and `if`.
#pragma once

#include "schema/compile/splitter.h"

namespace qnn_llama::schema {

// A value of `branch` fails the negated clause if it fits one of these. Where no clause can say
// how it fails, there is one that takes all values of the type and has a gap.
Clauses ways_to_fail(const Clause::Negation& negation, const Branch& branch, Splitter& splitter,
                     Workspace& workspace);

}  // namespace qnn_llama::schema

// Where a token that the masks forbid would have ended a string or a number.
#pragma once

#include <string_view>

#include "base/token_mask.h"
#include "masks/reply_matcher.h"
#include "schema/vocabulary.h"

namespace qnn_llama::schema {

// If `wanted` holds the rest of the state's scalar and then a delimiter, and the scalar may end so,
// this allows the tokens that fit the rules and give it the same value.
void allow_end_of_scalar(ReplyMatcher& matcher, const ReplyMatcher::State& state,
                         const TokenTrie& tokens, std::string_view wanted, TokenMask& mask);

}  // namespace qnn_llama::schema

// Finds added tokens in a text, before anything else splits it.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "tokenizer/tables.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

// An added token, or with kNoId the text between two, which is never empty.
struct Piece {
  TextRange range;
  int32_t id;
};

// Given a token and where it is spelt, the end of the quoted text that hides it, or 0 if none does.
using Hidden = std::function<size_t(int32_t id, TextRange range)>;

// Takes the leftmost match, and of those the longest.
std::vector<Piece> split_at_added_tokens(std::string_view text, const AddedTokens& tokens,
                                         const Unicode& unicode, const Hidden& hidden);

}  // namespace qnn_llama

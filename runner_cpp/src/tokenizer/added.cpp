#include "tokenizer/added.h"

#include <algorithm>

#include "base/utf8.h"

namespace qnn_llama {
namespace {

// The longest token that `text` starts with, or nullptr.
const AddedToken* longest_prefix(std::string_view text, const AddedTokens& tokens) {
  if (!tokens.first_bytes[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  auto first = tokens.sorted.begin(), last = tokens.sorted.end();
  // [first, last) holds the tokens longer than `size` that start with the text's first `size`
  // bytes.
  for (size_t size = 0; size < text.size() && first != last; ++size) {
    const auto byte_of = [&](const AddedToken& t) { return static_cast<uint8_t>(t.pattern[size]); };
    const uint8_t byte = text[size];
    first = std::partition_point(first, last, [&](const auto& t) { return byte_of(t) < byte; });
    last = std::partition_point(first, last, [&](const auto& t) { return byte_of(t) == byte; });
    if (first != last && first->pattern.size() == size + 1) longest = &*first++;
  }
  return longest;
}

bool touches_a_word(std::string_view text, TextRange range, const Unicode& unicode) {
  const auto is_word = [&](uint32_t c) { return unicode.properties(c) & Unicode::kWord; };
  return (range.begin > 0 && is_word(utf8::previous(text, range.begin))) ||
         (range.end < text.size() && is_word(utf8::next(text, range.end)));
}

// The start of the spaces that end at `at`, but not before `limit`.
size_t start_of_spaces(std::string_view text, size_t at, size_t limit, const Unicode& unicode) {
  for (size_t before = at; at > limit; at = before) {
    if (!(unicode.properties(utf8::previous(text, before)) & Unicode::kSpace)) break;
  }
  return at;
}

}  // namespace

std::vector<Piece> split_at_added_tokens(std::string_view text, const AddedTokens& tokens,
                                         const Unicode& unicode, const Hidden& hidden) {
  std::vector<Piece> pieces;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(at), tokens);
    if (token == nullptr) {
      ++at;
      continue;
    }
    TextRange range{at, at + token->pattern.size()};
    // As in `tokenizers`, the search goes on from here even if the match is turned down or widened.
    at = range.end;
    if (const size_t quote_end = hidden(token->id, range)) {
      at = std::min(at, quote_end);  // quoted text must not swallow a token that follows it
      continue;
    }
    if (token->flags & AddedToken::kSingleWord && touches_a_word(text, range, unicode)) continue;
    if (token->flags & AddedToken::kLeftStrip) {
      range.begin = start_of_spaces(text, range.begin, done, unicode);
    }
    if (token->flags & AddedToken::kRightStrip) {
      range.end = unicode.skip(text, std::max(range.end, done), Unicode::kSpace);
    }
    if (done < range.begin) pieces.push_back({{done, range.begin}, kNoId});
    pieces.push_back({range, token->id});
    done = range.end;
  }
  if (done < text.size()) pieces.push_back({{done, text.size()}, kNoId});
  return pieces;
}

}  // namespace qnn_llama

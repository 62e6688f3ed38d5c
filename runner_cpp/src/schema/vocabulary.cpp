#include "schema/vocabulary.h"

#include <algorithm>
#include <optional>

#include "schema/lexers.h"

namespace qnn_llama::schema {
namespace {

// The characters that `bytes` add to a string, an unfinished one included. None if they cannot come
// in one, and more than Vocabulary::kLongest if they close it.
std::optional<size_t> characters(std::string_view bytes) {
  Character character;
  size_t count = 0;
  for (const char byte : bytes) {
    if (character.whole() && byte == '"') return Vocabulary::kLongest + 1;
    count += character.whole();
    if (!character.feed(byte)) return std::nullopt;
  }
  return count;
}

// Comparing the first 8 bytes as a number is much faster, and mostly decides.
void sort_by_bytes(std::vector<TokenTrie::Token>& tokens) {
  std::vector<std::pair<uint64_t, TokenTrie::Token>> keyed;
  keyed.reserve(tokens.size());
  for (const TokenTrie::Token& token : tokens) {
    uint64_t key = 0;
    for (size_t i = 0; i < 8; ++i)
      key = key << 8 | (i < token.first.size() ? uint8_t(token.first[i]) : 0);
    keyed.emplace_back(key, token);
  }
  std::sort(keyed.begin(), keyed.end());
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = keyed[i].second;
}

}  // namespace

TokenTrie::TokenTrie(std::vector<Token> tokens) {
  sort_by_bytes(tokens);
  std::vector<uint32_t> path;  // the nodes of the previous token
  const auto cut_path = [&](size_t size) {
    for (; path.size() > size; path.pop_back()) nodes_[path.back()].end = nodes_.size();
  };
  std::string_view previous;
  for (const auto& [bytes, id] : tokens) {
    cut_path(std::mismatch(bytes.begin(), bytes.end(), previous.begin(), previous.end()).first -
             bytes.begin());
    for (const char byte : bytes.substr(path.size())) {
      path.push_back(nodes_.size());
      nodes_.push_back({0, uint32_t(ids_.size()), uint32_t(path.size()), uint8_t(byte)});
    }
    ids_.push_back(id);
    depth_ = std::max(depth_, bytes.size());
    previous = bytes;
  }
  cut_path(0);
  nodes_.push_back({0, uint32_t(ids_.size()), 0, 0});
  nodes_.shrink_to_fit();
}

TokenTrie::Token TokenTrie::longest(std::string_view text) const {
  Token best;
  for (size_t at = 0, size = 0; size < text.size() && nodes_[at].depth == size + 1;) {
    if (nodes_[at].byte != uint8_t(text[size])) {
      at = nodes_[at].end;
      continue;
    }
    ++size, ++at;
    // Of equal tokens the last, since SentencePiece's byte tokens come first and are a last resort.
    if (nodes_[at].first_id > nodes_[at - 1].first_id)
      best = {text.substr(0, size), ids_[nodes_[at].first_id - 1]};
  }
  return best;
}

TokenSet::TokenSet(const Tokenizer& tokenizer, std::vector<int32_t> token_ids)
    : ids(std::move(token_ids)) {
  std::vector<TokenTrie::Token> tokens;
  for (const int32_t id : ids) tokens.emplace_back(tokenizer.bytes(id), id);
  trie = TokenTrie(std::move(tokens));
}

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int size, const std::vector<int32_t>& stop_ids)
    : all(size), within_string(kLongest + 1, TokenMask(size)) {
  std::vector<TokenTrie::Token> tokens, others;
  for (int32_t id = 0; id < size; ++id) {
    all.allow(id);
    const std::string_view bytes = tokenizer.bytes(id);
    if (std::count(stop_ids.begin(), stop_ids.end(), id)) {
      stops.push_back(id);
    } else if (bytes.empty() || tokenizer.is_control(id)) {
      controls.push_back(id);
    } else {
      tokens.emplace_back(bytes, id);
      if (const auto count = characters(bytes)) {
        *count > kLongest ? others.push_back(tokens.back()) : within_string[*count].allow(id);
      }
    }
  }
  for (size_t n = 1; n <= kLongest; ++n) within_string[n].allow(within_string[n - 1]);
  text = TokenTrie(std::move(tokens));
  beyond_string = TokenTrie(std::move(others));
}

}  // namespace qnn_llama::schema

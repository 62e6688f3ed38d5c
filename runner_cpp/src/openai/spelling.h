// Decoding that spells out control tokens, which a TextDecoder leaves out.
#pragma once

#include <string>
#include <vector>

#include "base/utf8.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

// The characters that `id` completes.
inline std::string push_spelt(int32_t id, const Tokenizer& tokenizer, TextDecoder& decoder) {
  if (!tokenizer.is_control(id)) return std::string(decoder.push(id));
  const std::string unfinished(decoder.flush());
  decoder.reset(/*continuation=*/true);
  return unfinished + utf8::repaired(tokenizer.bytes(id));
}

inline std::string decode_spelt(const std::vector<int32_t>& ids, const Tokenizer& tokenizer) {
  TextDecoder decoder(tokenizer);
  std::string text;
  for (const int32_t id : ids) text += push_spelt(id, tokenizer, decoder);
  return text += decoder.flush();
}

}  // namespace qnn_llama

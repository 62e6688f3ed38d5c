// Turns a 4-bit head's estimates into logits: the likeliest tokens get theirs from 8-bit rows.
// llm/artifact/README.md defines the arithmetic, which llm/quant/rescoring.py follows bit for bit.
#pragma once

#include <cstdint>
#include <vector>

#include "base/token_mask.h"
#include "file/manifest.h"

namespace qnn_llama {

// Allocates only when constructed.
class Rescorer {
 public:
  // The manifest must have `rescoring`.
  explicit Rescorer(const Manifest& manifest);

  // Rewrites a row of estimates, given the head's query for the same token. With a `mask`, which
  // must not be empty, the candidates are chosen among its tokens.
  void rescore(uint16_t* logits, const uint16_t* query, const TokenMask* mask = nullptr);

 private:
  size_t choose(const uint16_t* estimates, uint16_t lowest);
  uint16_t exact(size_t id, size_t later) const;

  const Rescoring& table_;
  const LogitFormat format_;
  const size_t pool_;  // the ids below this can be candidates
  std::vector<uint16_t> maxima_;
  std::vector<uint32_t> ids_;     // the candidates come first, in rising order
  std::vector<uint16_t> values_;  // for each of ids_
  std::vector<int16_t> query_;
};

}  // namespace qnn_llama

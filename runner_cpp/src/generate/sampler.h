// Draws a token from quantized logits, without turning the row into floats.
#pragma once

#include <cstdint>
#include <vector>

#include "base/token_mask.h"
#include "file/manifest.h"
#include "generate/noise.h"
#include "generate/weights.h"
#include "qnn_llama.h"

namespace qnn_llama {

struct TokenBias {
  int32_t id;  // within the vocabulary
  double nats;
};

// OpenAI's, in nats: a token loses `presence` if the reply has it, and `frequency` for each time.
// Then it gains its bias.
struct Penalties {
  double presence = 0, frequency = 0;
  std::vector<TokenBias> biases = {};  // by rising id, with no id twice
};

// Applies the penalties, temperature, top-k, top-p and min-p in the order of `transformers`.
// Of equal logits the lower id ranks first. Allocates nothing for a token.
class Sampler {
 public:
  // Ids from `vocab_size` up are padding, and never drawn.
  Sampler(int vocab_size, const LogitFormat& format);

  // Throws Error if a setting is out of range. A history's reply follows its first `prompt_size`
  // ids.
  void configure(const qnn_llama_sampling& settings, Penalties penalties = {},
                 size_t prompt_size = 0);

  // The token to follow `history`, among those of `mask` if given, which must not be empty. The
  // penalties and the mask are written into `logits`. The noise depends on the seed, the position
  // and the id alone, so guessing or restoring a conversation changes no draw.
  int32_t sample(uint16_t* logits, const std::vector<int32_t>& history,
                 const TokenMask* mask = nullptr);

  // The id of the largest logit.
  int32_t likeliest(const uint16_t* logits);

 private:
  // The distance below the largest logit, then the id: the likeliest candidate is the smallest.
  using Candidate = uint64_t;

  struct Row {
    const uint16_t* logits;
    int top, floor;  // the largest logit, and the least that takes part

    Candidate candidate(size_t id) const { return Candidate(top - logits[id]) << 32 | id; }
  };

  void penalize(uint16_t* logits, const std::vector<int32_t>& history);
  void add_biases(uint16_t* logits, const TokenMask* mask) const;
  int top_k_floor();
  double weigh(const Row& row) const;
  int reach(double weight) const;
  Candidate last_kept(Row row);
  size_t gather(const Row& row);
  size_t keep_top_p(size_t count, double total);
  int32_t draw(const Row& row, size_t best_id, Candidate last, const GumbelNoise& noise) const;
  double mass(size_t count) const;
  // The probability, relative to the likeliest token's.
  float weight(Candidate candidate) const { return weights_(candidate >> 32); }

  const size_t vocab_size_;
  const LogitFormat format_;
  qnn_llama_sampling settings_{};
  Penalties penalties_;
  size_t prompt_size_ = 0;
  Weights weights_;
  double nats_ = 0;  // of one quantization step
  std::vector<uint16_t> maxima_, ranked_maxima_;
  std::vector<Candidate> candidates_;
  std::vector<uint32_t>
      uses_;  // while penalizing: 0 for an unused id, else 1 + its uses in the reply
};

}  // namespace qnn_llama

// Chooses among the file's steps: which size, and which context.
#pragma once

#include <vector>

#include "file/manifest.h"

namespace qnn_llama {

// A step, and how many tokens to give it.
struct Chunk {
  const Step* step = nullptr;
  int count = 0;
};

class Planner {
 public:
  // Uses only steps of `step_tokens`, unless that is 0. For 1, the smallest steps serve, and are
  // given one token at a time.
  Planner(const Manifest& manifest, int step_tokens);

  // Any sequence of up to context() tokens can be fed, from any start up to max_past().
  int context() const { return context_; }
  int max_past() const { return max_past_; }

  // The cheapest way to start on `remaining` tokens, with `past` in the cache.
  Chunk next(int past, int remaining) const;

  // The step that checks guesses in place of `decode`, which may be that very step, or null. It
  // has the same context, so that the cache does not move to and fro.
  const Step* verify(const Step& decode, int past) const;
  bool can_verify() const;
  // What such a step costs beyond a decode step, heads included: 0.2 for a fifth more.
  double verify_overhead(const Step& verify, const Step& decode) const;

 private:
  int room(const Step& step, int past, int remaining) const;
  double cost(const Step& step) const;
  const Head* head(int tokens) const;
  bool verifies(const Step& step) const;

  const std::vector<Head>& heads_;
  const int most_;                  // tokens in a chunk
  std::vector<const Step*> steps_;  // by tokens, then by context
  bool estimated_ = true;           // whether each has cycles
  int context_ = 0;
  int max_past_ = 0;
};

}  // namespace qnn_llama

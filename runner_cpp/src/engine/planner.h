// Chooses among the file's steps: which size, and which context.
#pragma once

#include <vector>

#include "model/manifest.h"

namespace qnn_llama {

// A step, and how many tokens to give it.
struct Chunk {
  const Step* step = nullptr;
  int count = 0;
};

class Planner {
 public:
  // Uses only steps of `step_tokens`, unless that is 0.
  Planner(const Manifest& manifest, int step_tokens);

  // Any sequence of up to context() tokens can be fed, from any start up to max_past().
  int context() const { return context_; }
  int max_past() const { return max_past_; }

  // The cheapest way to start on `remaining` tokens, with `past` in the cache.
  Chunk next(int past, int remaining) const;

  // The step that checks guesses in place of `decode`, if there is one, and how many tokens it has
  // room for. It has the same context, so that the cache does not move to and fro.
  Chunk verify(const Step& decode, int past) const;
  // What such a step costs beyond a decode step, heads included: 0.2 for a fifth more.
  double verify_overhead(const Step& verify, const Step& decode) const;

 private:
  int room(const Step& step, int past, int remaining) const;
  double cost(const Step& step) const;
  const Head* head(int tokens) const;

  const std::vector<Head>& heads_;
  std::vector<const Step*> steps_;  // by tokens, then by context
  bool estimated_ = true;           // whether each has cycles
  int context_ = 0;
  int max_past_ = 0;
};

// Steps of up to this many tokens can check guesses.
constexpr int kMaxVerifyTokens = 16;

}  // namespace qnn_llama

// What a chat or text request adds to a qnn_llama_request.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "generate/logprobs.h"
#include "generate/sampler.h"

namespace qnn_llama {

class Constraint;

// Lasts as long as the callback that gets it.
struct DrawnToken {
  int32_t id;
  // The characters that the token completes, before stop strings cut anything. Empty for a control
  // token and for a stop id; Tokenizer::bytes() has their text.
  std::string_view text;
  // These are set only if Extras::top_logprobs is.
  float logprob = 0;
  const TokenLogprob* top = nullptr;  // the likeliest first
  size_t top_count = 0;               // less than asked for, where a constraint allows fewer
};

// Overrules the model where a reply would otherwise end without an answer.
class Steering {
 public:
  virtual ~Steering() = default;
  // The tokens that may not come next, unless no other can. The list lasts until the next call.
  virtual const std::vector<int32_t>& banned() = 0;
  // The token that the reply gets in place of the one that was drawn.
  virtual int32_t replace(int32_t drawn) = 0;
};

struct Extras {
  Penalties penalties;
  // Must have been started for this reply.
  Constraint* constraint = nullptr;
  Steering* steering = nullptr;
  // Called once nothing can refuse the request, before its prompt is read. Returning false cancels.
  std::function<bool()> on_start;
  // Asks for logprobs, with this many alternatives for each token: 0 to Logprobs::kMaxTop.
  std::optional<int> top_logprobs;
  // Called for each token, the stop id included, before the request's on_text gets its text.
  // Returning false ends the reply as cancelled.
  std::function<bool(const DrawnToken&)> on_token;
  // Called with the logprobs of each token of the prompt but the first `scored`, and no text.
  // Needs top_logprobs.
  std::function<void(const DrawnToken&)> on_prompt_token;
  size_t scored = 1;  // at least the first, which nothing predicts
};

}  // namespace qnn_llama

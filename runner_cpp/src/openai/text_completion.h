// From the tokens of prompts and replies to OpenAI's text_completion, and to its chunks.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "file/model.h"
#include "generate/extras.h"
#include "openai/envelope.h"
#include "openai/request.h"

namespace qnn_llama {

// A token with its logprob and the likeliest alternatives. A prompt's first token has neither.
struct ScoredToken {
  explicit ScoredToken(int32_t id) : id(id) {}
  explicit ScoredToken(const DrawnToken& token)
      : id(token.id), logprob(token.logprob), top(token.top, token.top + token.top_count) {}

  int32_t id;
  std::optional<float> logprob;
  std::vector<TokenLogprob> top;
};

// For each choice of each prompt: start(), the reply's tokens and text as they come, and end().
class TextCompletion {
 public:
  // `model` and `request` must outlive this object. `on_chunk` may be empty.
  TextCompletion(const Model& model, const TextRequest& request, ChunkCallback on_chunk);

  // `scores` has an entry for each of the prompt's ids, if the request wants them echoed.
  void start(const TextRequest::Prompt& prompt, const ScoredToken* scores, size_t count);
  void add_token(const DrawnToken& token);
  void add_text(std::string_view text);
  // `unasked` counts the tokens that the runner put before the prompt.
  void end(const qnn_llama_reply& reply, size_t unasked);
  // Sends the last chunk, and returns the whole.
  std::string finish();

  bool refused() const { return refused_; }

 private:
  struct Placed {
    ScoredToken token;
    size_t offset;  // in characters, from the start of the prompt
  };
  // A whole choice, or what a chunk adds to it.
  struct Parts {
    std::string text;
    std::vector<Placed> tokens;
  };

  size_t place(int32_t id, std::string_view completed);
  std::string spelling(int32_t id) const;
  Json logprobs(const std::vector<Placed>& tokens) const;
  Json choice(const Parts& parts, Json finish_reason) const;
  void send_delta(Json finish_reason);
  void send(const Json& chunk);

  const Tokenizer& tokenizer_;
  const TextRequest& request_;
  const ChunkCallback on_chunk_;
  const Envelope envelope_;

  std::vector<Json> choices_;
  Parts whole_, delta_;
  size_t offset_ = 0;
  TextDecoder unfinished_;  // tells whether the tokens so far end inside a character
  Totals totals_;
  Json details_;  // of the latest prompt
  bool refused_ = false;
};

}  // namespace qnn_llama

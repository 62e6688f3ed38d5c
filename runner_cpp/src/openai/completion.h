// From a reply's tokens to OpenAI's chat.completion, and to its chunks as they come.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "file/model.h"
#include "generate/extras.h"
#include "generate/reply_text.h"
#include "openai/envelope.h"
#include "openai/request.h"
#include "openai/splitter.h"
#include "qnn_llama.h"

namespace qnn_llama {

class Completion final : ReplySplitter::Sink {
 public:
  // `model` and `request` must outlive this object, and the request's rules must have the model's
  // formats. `on_chunk` may be empty.
  Completion(const Model& model, const ChatRequest& request, const std::vector<int32_t>& prompt,
             ChunkCallback on_chunk);

  // Returns whether to go on.
  bool add(const DrawnToken& token);
  // Sends the last chunks, and returns the whole.
  std::string finish(qnn_llama_reply reply);

 private:
  // The whole message, or what a chunk adds to it.
  struct Parts {
    std::string reasoning, content;
    std::vector<Json> calls, logprobs;
  };

  void add_reasoning(std::string_view text) override;
  void add_content(std::string_view text) override;
  void add_call(const std::string& name, const std::string& arguments) override;

  Json describe(int32_t id, float logprob) const;
  Json message(const Parts& parts, bool with_role, bool with_content) const;
  Json choice(const char* key, Json message, const Parts& parts, Json finish_reason) const;
  Json usage(const qnn_llama_reply& reply) const;
  void send_delta(const char* finish_reason);
  void send(const Json& chunk);

  const Model& model_;
  const ChatRequest& request_;
  const ChunkCallback on_chunk_;
  const Envelope envelope_;
  const uint64_t call_seed_;
  TextDecoder decoder_;
  ReplySplitter splitter_;
  ReplyText content_{0};  // stop strings apply to free content alone

  Parts whole_, delta_;
  int reasoning_tokens_ = 0;
  bool started_ = false, refused_ = false;
};

}  // namespace qnn_llama

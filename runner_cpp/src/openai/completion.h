// OpenAI's chat.completion, and its chunks as they come.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "file/model.h"
#include "openai/choice.h"
#include "openai/envelope.h"
#include "openai/request.h"
#include "qnn_llama.h"

namespace qnn_llama {

// For each choice: next_choice(), send_news() once its prompt is accepted, add() for each token,
// and end(). The functions that return a bool say whether to go on.
class Completion {
 public:
  // The arguments must outlive this object, and the request's rules must have the model's formats.
  // `calls` is null if the reply may make none, and `on_chunk` may be empty.
  Completion(const Model& model, const ChatRequest& request, const std::vector<int32_t>& prompt,
             int context, const schema::CallRules* calls, ChunkCallback on_chunk);

  Steering& next_choice();
  bool send_news();
  bool add(const DrawnToken& token);
  bool end(qnn_llama_reply reply);
  // Sends the last chunk, and returns the whole. `unenforced` is as a Constraint lists it.
  std::string finish(const std::vector<std::string>& unenforced);

 private:
  void send(const Json& chunk);

  const Model& model_;
  const ChatRequest& request_;
  const ChunkCallback on_chunk_;
  const Envelope envelope_;
  const Choice::Plan plan_;

  std::optional<Choice> choice_;
  std::vector<Json> choices_;
  Totals totals_;
  int reasoning_tokens_ = 0;
  Json details_;  // of the latest choice
  bool refused_ = false;
};

}  // namespace qnn_llama

// Turns the chunks of a chat completion into a response and its events.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "openai/envelope.h"
#include "responses/item.h"
#include "responses/request.h"

namespace qnn_llama {

// The response grows only by what its events tell, whether or not anyone takes them.
class Response {
 public:
  Response(const ResponsesRequest& request, ChunkCallback on_event);

  // Returns false once the callback has cancelled the reply.
  bool add(const Json& chunk);
  // Returns the whole response. It has the completion's `runner`, which no event has.
  Json finish(const Json& completion);

 private:
  void start(const Json& chunk);
  void add_delta(const Json& delta);
  void add_to_call(const Json& call);
  void add_text(OutputItem::Kind kind, const Json* text);
  void open(OutputItem::Kind kind, const Json& call = {});
  void close(const char* status);
  void send(const std::string& type, Json::Members keys);

  const ResponsesRequest& request_;
  const ChunkCallback on_event_;
  std::string id_;            // without a prefix; empty until the first chunk
  Json response_;             // as it starts
  std::vector<Json> output_;  // the items that are closed
  std::optional<OutputItem> open_;
  std::vector<Json> logprobs_;  // of tokens whose text has not come yet
  int calls_ = 0;
  int events_ = 0;
  bool answered_ = false;  // whether there is an item other than reasoning
  bool refused_ = false;
};

}  // namespace qnn_llama

// An item of a response's `output`, and the events that tell of its growth.
#pragma once

#include <functional>
#include <string>

#include "base/json.h"

namespace qnn_llama {

class OutputItem {
 public:
  enum Kind { kMessage, kReasoning, kSummary, kCall };
  // Gets an event's type, without "response.", and its other keys.
  using Send = std::function<void(const std::string& type, Json::Members keys)>;

  // Sends the events that open it. `call` is the first delta of a chat completion's tool call.
  OutputItem(Kind kind, const std::string& response_id, size_t index, Send send,
             const Json& call = {});

  Kind kind() const { return kind_; }
  // Adds to its text, or to a call's arguments. Only a message has logprobs.
  void append(const std::string& text, const std::vector<Json>& logprobs = {});
  // Sends the events that close it, and returns it whole.
  Json close(const char* status);

 private:
  Json item(const char* status, bool with_part) const;
  Json part() const;
  void send_within(const std::string& type, Json::Members keys) const;

  const Kind kind_;
  const std::string id_;
  const size_t index_;
  const Send send_;
  const Json call_;
  std::string text_;
  std::vector<Json> logprobs_;
};

}  // namespace qnn_llama

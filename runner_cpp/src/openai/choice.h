// From a reply's tokens to one choice of a chat.completion, and to the deltas that add up to it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "file/model.h"
#include "generate/extras.h"
#include "generate/reply_text.h"
#include "openai/request.h"
#include "reply/splitter.h"
#include "reply/thinking_budget.h"

namespace qnn_llama {

class Choice final : public Steering, ReplySplitter::Sink {
 public:
  struct Plan {
    ReplySplitter::Form form;
    int room;              // the most tokens that the reply may have
    uint64_t prompt_hash;  // makes the ids of calls differ within a conversation
  };

  // `model` and `request` must outlive this object.
  Choice(const Model& model, const ChatRequest& request, const Plan& plan, int index);

  const std::vector<int32_t>& banned() override;
  int32_t replace(int32_t drawn) override;

  // Returns false once a stop string has come.
  bool add(const DrawnToken& token);
  // Takes in all that was held back, and corrects the reply's reason if a stop string ended it.
  void finish(qnn_llama_reply& reply);

  // The choice of a chunk, with all that is new. There is none if nothing is.
  std::optional<Json> take_delta();
  // The choice of the whole reply, after finish() and a last take_delta().
  Json whole() const;
  int reasoning_tokens() const { return reasoning_tokens_; }

 private:
  struct Call {
    size_t index;
    std::optional<std::string> name;  // a delta has it only for a new call
    std::string arguments;
  };
  // The whole message, or what a chunk adds to it.
  struct Parts {
    std::string reasoning, content;
    std::vector<Call> calls;
    std::vector<Json> logprobs;
  };

  void add_reasoning(std::string_view text) override;
  void add_content(std::string_view text) override;
  void begin_call(const std::string& name) override;
  void add_arguments(std::string_view json) override;

  Json describe(int32_t id, float logprob) const;
  Json describe(const Call& call, bool in_delta) const;
  Json wrap(const char* key, Json message, const Parts& parts) const;

  const Model& model_;
  const ChatRequest& request_;
  const int index_;
  const uint64_t prompt_hash_;
  TextDecoder decoder_;
  ReplySplitter splitter_;
  std::optional<ThinkingBudget> budget_;
  ReplyText content_{0};  // stop strings apply to free content alone

  Parts whole_, delta_;
  std::vector<int32_t> banned_;
  size_t calls_ = 0;
  int tokens_ = 0, reasoning_tokens_ = 0;
  bool started_ = false;
  const char* finish_reason_ = nullptr;
};

}  // namespace qnn_llama

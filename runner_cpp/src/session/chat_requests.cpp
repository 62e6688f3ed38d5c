// The part of Session that answers chat requests.
#include "openai/completion.h"
#include "openai/fields.h"
#include "openai/request.h"
#include "openai/spelling.h"
#include "session/session.h"

namespace qnn_llama {
namespace {

// Whether the prompt ends with `mark`, but for white space.
bool ends_with(const std::vector<int32_t>& prompt, const std::string& mark,
               const Tokenizer& tokenizer) {
  constexpr size_t kSpaces = 8;  // tokens that may follow it
  const size_t count = std::min(prompt.size(), mark.size() + kSpaces);
  std::string tail = decode_spelt({prompt.end() - count, prompt.end()}, tokenizer);
  tail.resize(tail.find_last_not_of(" \t\r\n") + 1);
  return tail.size() >= mark.size() && tail.substr(tail.size() - mark.size()) == mark;
}

// A template may open the reasoning in the prompt, or close it there.
void add_thinking(ChatRequest& request, const Model& model, const std::vector<int32_t>& prompt,
                  bool no_think) {
  const std::optional<ThinkingFormat>& marks = model.chat->thinking();
  const bool has_switch = model.chat->has_thinking_switch();
  ReplyRules& rules = request.rules;
  if (marks && !ends_with(prompt, marks->close, *model.tokenizer)) {
    rules.starts_in_thinking = ends_with(prompt, marks->open, *model.tokenizer);
    const bool switched_off = has_switch && !request.thinking.value_or(!no_think);
    if (rules.starts_in_thinking || !switched_off) rules.thinking = marks;
  }
  if (!request.thinking || has_switch) return;
  if (*request.thinking ? !rules.thinking : rules.starts_in_thinking) {
    Fields::refuse("chat_template_kwargs.enable_thinking",
                   "cannot be honoured, since this model's chat template has no such switch",
                   "leave it out");
  }
}

}  // namespace

std::string Session::complete_chat(const Json& json, const ChunkCallback& on_chunk,
                                   const std::atomic<bool>& cancelled) {
  if (!chat()) {
    throw Error(Code::kInvalidArgument,
                model_->chat ? "a raw session takes no chat request"
                             : "this is a base model, which takes no chat request",
                model_->chat ? "open it without raw mode (--raw)" : "give it text to complete");
  }
  qnn_llama_request settings = default_request();
  ChatRequest request = ChatRequest::read(json, {settings.sampling, model_->manifest.vocab_size});
  settings.sampling = request.sampling;
  settings.max_tokens = request.max_tokens;

  ReplyRules& rules = request.rules;
  if (!rules.tools.empty()) rules.tool_format = model_->chat->tool_format();
  CachedRequest owner = write_request_prompt(request);
  add_thinking(request, *model_, prompt_, no_think_);

  Completion completion(*model_, request, prompt_, on_chunk);
  Extras extras;
  extras.penalties = request.penalties;
  extras.top_logprobs = request.top_logprobs;
  extras.on_token = [&](const DrawnToken& token) { return completion.add(token); };
  if (!rules.tools.empty() || rules.content != ReplyRules::Content::kFree) {
    constraint_.start(rules);
    extras.constraint = &constraint_;
  }
  claim_cache(std::move(owner));
  return completion.finish(answer(settings, /*continuation=*/false, cancelled, extras));
}

}  // namespace qnn_llama

// The part of Session that answers chat requests.
#include "base/bytes.h"
#include "openai/completion.h"
#include "openai/request.h"
#include "openai/spelling.h"
#include "session/session.h"

namespace qnn_llama {
namespace {

constexpr char kSpace[] = " \t\r\n";

// Whether the prompt ends with `mark`, but for white space.
bool ends_with(const std::vector<int32_t>& prompt, const std::string& mark,
               const Tokenizer& tokenizer) {
  constexpr size_t kSpaces = 8;  // tokens that may follow it
  const size_t count = std::min(prompt.size(), mark.size() + kSpaces);
  std::string tail = decode_spelt({prompt.end() - count, prompt.end()}, tokenizer);
  tail.resize(tail.find_last_not_of(kSpace) + 1);
  return tail.size() >= mark.size() && tail.substr(tail.size() - mark.size()) == mark;
}

// A template may open the reasoning in the prompt, or close it there.
void add_thinking(ChatRequest& request, const Model& model, const std::vector<int32_t>& prompt,
                  bool no_think) {
  const std::optional<ThinkingFormat>& marks = model.chat->thinking();
  ReplyRules& rules = request.rules;
  if (marks && !ends_with(prompt, marks->close, *model.tokenizer)) {
    rules.starts_in_thinking = ends_with(prompt, marks->open, *model.tokenizer);
    const bool switched_off =
        model.chat->has_thinking_switch() && !request.thinking.value_or(!no_think);
    if (rules.starts_in_thinking || !switched_off) rules.thinking = marks;
  }
  if (request.thinking == true && !rules.thinking) request.ignored_keys.add(request.thinking_key);
}

// A reply that goes on from the last message is in that message's thinking, or in its answer.
void add_begun_reply(ChatRequest& request, const std::optional<ThinkingFormat>& marks) {
  ReplyRules& rules = request.rules;
  std::string_view text = request.messages.array().back()["content"].string();
  const size_t start = text.find_first_not_of(kSpace);
  if (start == text.npos) return;
  const size_t close = marks ? text.rfind(marks->close) : text.npos;
  rules.starts_in_thinking =
      marks && close == text.npos && starts_with(text.substr(start), marks->open);
  rules.thinking = rules.starts_in_thinking ? marks : std::nullopt;
  if (rules.starts_in_thinking) return;
  if (close != text.npos) text.remove_prefix(close + marks->close.size());
  rules.begun = text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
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
  if (!request.wants_reply) {
    Fields::refuse("add_generation_prompt", "is false, so the model would not answer",
                   "leave it out, or set 'continue_final_message' to true");
  }
  settings.max_tokens = request.max_tokens;
  const Variant& variant = choose_variant(request);

  ReplyRules& rules = request.rules;
  if (!rules.tools.empty()) rules.tool_format = model_->chat->tool_format();
  CachedRequest owner = write_request_prompt(request);
  add_thinking(request, *model_, prompt_, no_think_);
  if (request.continues) add_begun_reply(request, model_->chat->thinking());
  const bool constrained = !rules.tools.empty() || rules.content != ReplyRules::Content::kFree;
  if (constrained) constraint_.start(rules);

  Completion completion(*model_, request, prompt_, context(),
                        constrained ? constraint_.calls() : nullptr, on_chunk);
  Extras extras;
  extras.penalties = request.penalties;
  extras.constraint = constrained ? &constraint_ : nullptr;
  extras.top_logprobs = request.top_logprobs;
  extras.on_start = [&] { return completion.send_news(); };
  extras.on_token = [&](const DrawnToken& token) { return completion.add(token); };
  claim_cache(std::move(owner), variant);
  for (int index = 0; index < request.choices; ++index) {
    if (constrained && index > 0) constraint_.start(rules);
    settings.sampling = request.sampling_of(index);
    extras.steering = &completion.next_choice();
    if (!completion.end(answer(settings, request.continues, cancelled, extras))) break;
  }
  return completion.finish(constrained ? constraint_.unenforced() : std::vector<std::string>());
}

}  // namespace qnn_llama

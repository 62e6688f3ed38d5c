// A conversation as the model's own chat template would write it. See docs/text.md.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "prompt/tool_format.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

struct ChatOptions {
  // Ends with the text that makes the model answer.
  bool generation_prompt = true;
  // The template's `enable_thinking`. Unset leaves the template's default.
  std::optional<bool> thinking;
  // The date for templates that print one. Unset means ChatFormat::now().
  std::optional<std::tm> date;
};

// The marks around the model's reasoning.
struct ThinkingFormat {
  std::string open, close;
};

// The local date, at 00:00.
std::tm today();

// Immutable, so any number of threads may share one.
class ChatFormat {
 public:
  // Reads the manifest's `text.chat`, and throws Error if it is malformed.
  explicit ChatFormat(const Json& chat);
  ChatFormat(ChatFormat&&) noexcept;
  ChatFormat& operator=(ChatFormat&&) noexcept;
  ~ChatFormat();

  // The ids of `apply_chat_template`, except that control tokens spelt out in a message or a tool
  // stay text. So do the marks of calls, results and reasoning, but for those in a system or
  // assistant message. Calls that the template would leave out are written into their message.
  // Messages are as transformers takes them: `role`, `content` (a string or null),
  // `reasoning_content`, `tool_calls` with arguments as objects, `tool_call_id` and `name`. `tools`
  // is a list, or null. What the template refuses is an Error(Code::kInvalidArgument), and what
  // exceeds its limits an Error(Code::kTooLong).
  std::vector<int32_t> encode(const Tokenizer& tokenizer, const Json& messages, const Json& tools,
                              ChatOptions options) const;

  // Throws an Error that names the reason, if this model cannot be given tools.
  const ToolFormat& tool_format() const;
  const std::optional<ThinkingFormat>& thinking() const;

  // The local date, with the time of day only if the template may print that.
  std::tm now() const;

  bool accepts_system_prompt() const;
  // Whether ChatOptions::thinking changes anything.
  bool has_thinking_switch() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace qnn_llama

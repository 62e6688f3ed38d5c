// A conversation as the model's own chat template would write it. See docs/text.md.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "history/history.h"
#include "prompt/tool_format.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

struct ChatOptions {
  enum class Ending {
    kGenerationPrompt,   // the text that makes the model answer
    kLastMessage,        // with all that the template writes after it
    kWithinLastMessage,  // an assistant's, which the model goes on with
  };

  bool generation_prompt() const { return ending == Ending::kGenerationPrompt; }

  Ending ending = Ending::kGenerationPrompt;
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
  // What the template refuses is an Error(Code::kInvalidArgument), and what exceeds its limits an
  // Error(Code::kTooLong).
  std::vector<int32_t> encode(const Tokenizer& tokenizer, History history,
                              const ChatOptions& options) const;

  // Rewrites a history that the template would refuse, or of which it would drop a message.
  History repair(History history, const ChatOptions& options) const;

  // Throws an Error that names the reason, if this model cannot be given tools.
  const ToolFormat& tool_format() const;
  const std::optional<ThinkingFormat>& thinking() const;

  // The local date, with the time of day only if the template may print that.
  std::tm now() const;

  // Whether ChatOptions::thinking changes anything.
  bool has_thinking_switch() const;

 private:
  struct Parts;

  ChatOptions with_date(ChatOptions options) const;
  void check(const History& history) const;

  std::unique_ptr<const Parts> parts_;
};

}  // namespace qnn_llama

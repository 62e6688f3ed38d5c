// The chats of format 1, which stores the fixed text around each message in place of the template.
#pragma once

#include <memory>

#include "prompt/chat.h"

namespace qnn_llama {

// A conversation as one text, so that tokens can span a message and the template's own words.
struct ChatText {
  std::string text;
  std::vector<Quote> quoted;
};

// Writes messages whose roles are system, user and assistant.
class ChatLayouts {
 public:
  explicit ChatLayouts(const Json& chat);
  ~ChatLayouts();

  ChatText write(const std::vector<Json>& messages, const ChatOptions& options) const;
  bool accepts_system_prompt() const;
  bool has_thinking_switch() const;

 private:
  struct Layouts;
  std::unique_ptr<const Layouts> layouts_;
};

}  // namespace qnn_llama

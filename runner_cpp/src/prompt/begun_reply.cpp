#include "prompt/begun_reply.h"

#include "base/utf8.h"
#include "jinja/text.h"

namespace qnn_llama {
namespace {

// A space follows it, which shows whether the template trims the message.
constexpr std::string_view kTag = "90715-GOES-ON";

[[noreturn]] void refuse(const std::string& why, const std::string& fix) {
  throw Error(Code::kInvalidArgument, "'continue_final_message' is set, but " + why, fix);
}

void trim_end(std::string& text) {
  for (size_t at = text.size(); at > 0 && jinja::Char(utf8::previous(text, at)).is_space();) {
    text.resize(at);
  }
}

}  // namespace

void tag_begun_reply(Json& message) {
  constexpr char kFix[] = "end the messages with the start of the assistant's reply";
  if (!has_role(message, "assistant")) refuse("the last message is not the assistant's", kFix);
  if (!calls_of(message).empty()) refuse("the last message has tool calls", kFix);
  message.set("content", cat(text_at(message, "content"), kTag, " "));
}

void cut_at_tag(ChatText& chat) {
  std::string& text = chat.text;
  const size_t tag = text.rfind(kTag);
  if (tag == text.npos) refuse("the chat template leaves out the last message", "leave it out");
  const bool trims = text[tag + kTag.size()] != ' ';
  text.resize(tag);
  if (trims) trim_end(text);

  while (!chat.quoted.empty() && chat.quoted.back().begin >= text.size()) chat.quoted.pop_back();
  if (!chat.quoted.empty()) chat.quoted.back().end = std::min(chat.quoted.back().end, text.size());
}

}  // namespace qnn_llama

// The part of Session that tells the kinds of request apart.
#include "openai/request.h"
#include "session/session.h"

namespace qnn_llama {
std::string Session::complete(std::string_view text, const ChunkCallback& on_chunk) {
  const Cancellation::Turn turn(cancellation_);
  const Json json = parse_request(text);
  if (json.is_object() && json.find("prompt") && !json.find("messages")) {
    return complete_text(json, on_chunk, turn.cancelled);
  }
  return complete_chat(json, on_chunk, turn.cancelled);
}

}  // namespace qnn_llama

// Chat requests to a toy model, and the parts of their replies.
#pragma once

#include <string>

#include "check.h"
#include "toy_model.h"

namespace qnn_llama::toy {

inline const Spec kChatModel{{{1, 128, 128}, {4, 128, 128}, {16, 128, 112}}, {1, 4}, /*chat=*/true};

inline std::string asking(const std::string& text, const std::string& more = R"("max_tokens":12)") {
  return cat(R"({"messages":[{"role":"user","content":")", text, R"("}],)", more, "}");
}

inline Json ask(Toy& toy, const std::string& request, const ChunkCallback& on_chunk = {}) {
  return Json::parse(toy.session.complete(request, on_chunk));
}

inline const Json& choice(const Json& reply) { return reply["choices"].array().at(0); }
inline std::string content(const Json& reply) {
  return choice(reply)["message"]["content"].string();
}
inline std::string reason(const Json& reply) { return choice(reply)["finish_reason"].string(); }
inline int cached(const Json& reply) {
  return reply["usage"]["prompt_tokens_details"]["cached_tokens"].integer();
}

inline std::string saved(Toy& toy) {
  toy.session.save(test::temporary("saved"));
  return test::read_file(test::temporary("saved"));
}

}  // namespace qnn_llama::toy

// What the replies to chat requests and to text requests have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/json.h"
#include "qnn_llama.h"

namespace qnn_llama {

// Gets the JSON of a chunk. Returning false cancels the reply, and no further chunk comes.
using ChunkCallback = std::function<bool(const std::string&)>;

// Gives a reply and all its chunks the same id, time and model.
class Envelope {
 public:
  Envelope(const char* id_prefix, std::string model);

  Json operator()(const char* object, std::vector<Json> choices) const;

 private:
  const std::string id_, model_;
  const int64_t created_;
};

std::string hex_id(uint64_t value);
const char* finish_reason(qnn_llama_stop_reason reason, bool has_calls = false);
Json usage_of(const qnn_llama_reply& reply);
// What OpenAI's format has no place for.
Json details_of(const qnn_llama_reply& reply, uint64_t seed);

}  // namespace qnn_llama

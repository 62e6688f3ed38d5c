// What the replies to chat requests and to text requests have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/json.h"
#include "openai/settings.h"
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

// The counts and times of all of a request's choices.
class Totals {
 public:
  // The choices of one prompt count it once. `unasked` tokens of it, at its start, do not count.
  void add(const qnn_llama_reply& reply, bool new_prompt, int unasked = 0);

  Json usage() const;
  Json timings() const;  // under llama.cpp's names, which clients know

 private:
  int prompt_ = 0, cached_ = 0, output_ = 0;
  int decoded_ = 0;  // the output but for first tokens, which come with their prompt
  double prompt_ms_ = 0, decode_ms_ = 0;
};

std::string hex_id(uint64_t value);
const char* finish_reason(qnn_llama_stop_reason reason, bool has_calls = false);
// What OpenAI's format has no place for.
Json details_of(const qnn_llama_reply& reply, const RequestSettings& request);

}  // namespace qnn_llama

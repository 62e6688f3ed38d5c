// What chat requests and text requests have in common. See docs/chat.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "generate/sampler.h"
#include "openai/fields.h"
#include "qnn_llama.h"

namespace qnn_llama {

struct RequestSettings {
  static constexpr size_t kMaxBytes = QNN_LLAMA_MAX_REQUEST_SIZE, kMaxStops = 64;
  static constexpr int kMaxChoices = 128;

  // Each choice has a seed of its own. The first has the request's.
  qnn_llama_sampling sampling_of(int choice) const {
    qnn_llama_sampling own = sampling;
    own.seed += choice;
    return own;
  }

  int32_t max_tokens = -1;
  int choices = 1;  // for each prompt
  qnn_llama_sampling sampling{};
  Penalties penalties;
  std::vector<std::string> stops;
  std::optional<int> top_logprobs;  // set if logprobs are wanted

  // The labels that tell one client from another, as JSON. Empty for a request that has none.
  std::string client;
  std::optional<std::string> model;  // may name an adapter, and is repeated in the reply
  bool stream = false, stream_usage = false;
  IgnoredKeys ignored_keys;
};

// What reading a request needs to know of the model.
struct ModelDefaults {
  qnn_llama_sampling sampling;
  int vocab_size;
};

// The keys that read_settings() reads, followed by `others`.
Fields::Keys with_setting_keys(Fields::Keys others);

// Fills in all but top_logprobs. A request with no limit of its own keeps `max_tokens` as it is.
void read_settings(const Fields& request, const ModelDefaults& model, RequestSettings& settings);

}  // namespace qnn_llama

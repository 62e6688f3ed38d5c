// A conversation and its cache as a file. llm/artifact/README.md describes the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "session/conversation.h"

namespace qnn_llama {

struct Saved {
  Conversation conversation;
  std::optional<CachedRequest> request;  // unset if the cache is that of the conversation
  const Variant* variant;                // that made the cache
  std::vector<int32_t> cached_ids;
  std::string_view cache;  // packed; points into the file
  Snapshots snapshots;
};

// `model` is the model file's identity. Refuses to replace a file of another kind.
void write_saved(const std::string& path, uint64_t model, const Conversation& conversation,
                 const std::optional<CachedRequest>& request, const Engine& engine);

// Throws Error unless all of `file` is sound and fits an engine of this model and `capacity`.
Saved parse_saved(std::string_view file, const std::string& name, uint64_t model,
                  const Manifest& manifest, int capacity);

}  // namespace qnn_llama

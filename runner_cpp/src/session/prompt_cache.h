// Decides what the engine's cache holds before a prompt is read. `cached_tokens` and the timing
// tell a client how far its prompt matches, so it must find no text there that another client sent,
// other than a system prompt and tools. It never finds the keys of another adapter. See
// docs/cache.md.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "session/conversation.h"
#include "session/kept_prefixes.h"

namespace qnn_llama {

// Whose prompt the cache holds.
struct CacheOwner {
  std::optional<CachedRequest> request;  // unset for the session's turns
  std::vector<int32_t> shared_ids;       // its system prompt and tools
  const Variant* variant;
};

class PromptCache {
 public:
  // `megabytes` is qnn_llama_options::cache_mb. `forget_learnt` is called when the cache changes
  // hands, to drop all else that derives from a client's text.
  PromptCache(Engine& engine, const Manifest& manifest, int context, int megabytes,
              std::function<void()> forget_learnt);

  // The request that the cache holds. It is unset while the cache belongs to the turns.
  const std::optional<CachedRequest>& request() const { return request_; }

  // Leaves in the engine the longest start of `prompt` that `owner` may use, and keeps what this
  // displaces.
  void claim(CacheOwner owner, const std::vector<int32_t>& prompt);
  // Replaces all by the packed cache of a save.
  void restore(CacheOwner owner, const std::vector<int32_t>& ids, const char* packed,
               const Snapshots& snapshots);
  // Forgets all requests, and gives the cache to the turns.
  void reset(const std::vector<int32_t>& shared_ids);
  // Frees the memory of the kept prefixes.
  void release() { kept_.clear(); }

  // Puts the engine's cache back as it was, with its owner.
  class Backup {
   public:
    explicit Backup(PromptCache& cache);
    ~Backup();

   private:
    PromptCache& cache_;
    std::optional<CachedRequest> request_;
    Prefix current_;
    std::string packed_;
    Snapshots snapshots_;
  };

 private:
  void assign(CacheOwner owner, const std::vector<int32_t>& prompt, int pinned);

  Engine& engine_;
  const std::function<void()> forget_learnt_;
  KeptPrefixes kept_;
  std::optional<CachedRequest> request_;
  // What the engine holds, whose ids are brought up to date before use. With a `prompt_size` of 0,
  // it is not worth keeping.
  Prefix current_;
};

}  // namespace qnn_llama

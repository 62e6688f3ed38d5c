#include "session/prompt_cache.h"

#include <algorithm>
#include <new>
#include <utility>

namespace qnn_llama {
namespace {

// The default budget holds 2,340 tokens of Qwen3-1.7B with a 16-bit cache. A small model gets less.
constexpr size_t kDefaultMegabytes = 256, kDefaultContexts = 4;

// Those of the engine. With the ones in kept prefixes, they count towards the budget.
constexpr size_t kMaxSnapshots = 8;

size_t budget_in_bytes(const Manifest& manifest, int context, int megabytes) {
  if (megabytes != 0) return size_t(std::max(megabytes, 0)) << 20;
  const size_t each = context * manifest.slot_bytes() + kMaxSnapshots * manifest.state_bytes();
  return std::min(kDefaultMegabytes << 20, kDefaultContexts * each);
}

// Gives the engine up to half of the budget for its snapshots, and returns the rest.
size_t after_snapshots(Engine& engine, size_t state_bytes, size_t budget) {
  const size_t count = state_bytes ? std::min(kMaxSnapshots, budget / 2 / state_bytes) : 0;
  engine.limit_snapshots(count);
  return budget - count * state_bytes;
}

Client client_of(const CacheOwner& owner) {
  return {owner.request ? std::optional(owner.request->client) : std::nullopt, owner.variant};
}

}  // namespace

PromptCache::PromptCache(Engine& engine, const Manifest& manifest, int context, int megabytes,
                         std::function<void()> forget_learnt)
    : engine_(engine),
      forget_learnt_(std::move(forget_learnt)),
      kept_(after_snapshots(engine, manifest.state_bytes(),
                            budget_in_bytes(manifest, context, megabytes)),
            manifest.slot_bytes()) {}

void PromptCache::claim(CacheOwner owner, const std::vector<int32_t>& prompt) {
  const Client client = client_of(owner);
  if (client != current_.client) forget_learnt_();
  current_.ids = engine_.ids();
  const int usable = current_.usable(client, prompt);
  const KeptPrefixes::Match match = kept_.find(client, prompt, engine_.reachable(usable));

  // The turns never go back to an earlier state.
  const bool goes_on =
      (!client.labels && client == current_.client) || current_.is_continued_by(client, prompt);
  if (!goes_on && current_.prompt_size > 0) {
    try {
      kept_.keep(current_, engine_, match);
    } catch (const std::bad_alloc&) {
      release();  // the request needs the memory more
    }
  }
  engine_.switch_to(*client.variant);
  engine_.truncate(usable);
  assign(std::move(owner), prompt, goes_on ? current_.pinned_in(prompt) : 0);
  KeptPrefixes::load(match, prompt, engine_);
}

void PromptCache::restore(CacheOwner owner, const std::vector<int32_t>& ids, const char* packed,
                          const Snapshots& snapshots) {
  release();
  forget_learnt_();
  engine_.switch_to(*owner.variant);
  assign(std::move(owner), ids, /*pinned=*/ids.size());
  engine_.restore(ids, packed, snapshots);
}

void PromptCache::reset(const std::vector<int32_t>& shared_ids) {
  release();
  forget_learnt_();
  if (request_) engine_.truncate(std::min(current_.shared, engine_.past()));
  assign({std::nullopt, shared_ids, &engine_.variant()}, engine_.ids(), /*pinned=*/0);
  current_.prompt_size = 0;
}

void PromptCache::assign(CacheOwner owner, const std::vector<int32_t>& prompt, int pinned) {
  current_.client = client_of(owner);
  current_.ids.clear();
  current_.prompt_size = prompt.size();
  current_.shared = common_start(prompt, owner.shared_ids);
  current_.pinned = pinned;
  request_ = std::move(owner.request);
}

PromptCache::Backup::Backup(PromptCache& cache)
    : cache_(cache),
      request_(cache.request_),
      current_(cache.current_),
      snapshots_(cache.engine_.snapshots(kMaxSnapshots + 1)) {
  current_.ids = cache.engine_.ids();
  cache.engine_.cache().pack([&](std::string_view bytes) { packed_ += bytes; });
  cache.current_.prompt_size = 0;  // this is its copy
}

PromptCache::Backup::~Backup() {
  cache_.engine_.switch_to(*current_.client.variant);
  cache_.engine_.restore(current_.ids, packed_.data(), snapshots_);
  if (request_) cache_.forget_learnt_();
  cache_.request_ = std::move(request_);
  cache_.current_ = std::move(current_);
}

}  // namespace qnn_llama

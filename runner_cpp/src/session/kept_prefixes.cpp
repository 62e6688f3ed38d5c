#include "session/kept_prefixes.h"

#include <algorithm>
#include <utility>

#include "session/conversation.h"

namespace qnn_llama {
namespace {

// A template may write the end of a prompt differently once a reply follows, as Qwen3's does with
// its empty reasoning. That end has at most this many tokens.
constexpr int kRewrittenEnd = 8;
constexpr size_t kBlockRecordBytes = 64;  // about, of a shared_ptr with its count and deleter

int blocks_for(int tokens) {
  return (tokens + KeptPrefixes::kBlockTokens - 1) / KeptPrefixes::kBlockTokens;
}

}  // namespace

size_t KeptPrefixes::Kept::bytes_beside_blocks() const {
  size_t bytes = sizeof *this + ids.size() * sizeof(int32_t);
  bytes += blocks.size() * kBlockRecordBytes + (client.labels ? client.labels->size() : 0);
  if (!snapshots) return bytes;
  for (const Snapshot& own : *snapshots) bytes += own.state->size();
  return bytes;
}

void KeptPrefixes::Kept::cut_to(int size) {
  ids.resize(size);
  ids.shrink_to_fit();
  while (snapshots && !snapshots->empty() && snapshots->back().position > size) {
    snapshots->pop_back();
  }
}

// Another client's prompt is not even compared with the rest, so the timing shows nothing of it.
int Prefix::usable(const Client& asking, const std::vector<int32_t>& prompt) const {
  if (asking.variant != client.variant) return 0;
  const auto end = asking == client ? ids.end() : ids.begin() + std::min<int>(shared, ids.size());
  return std::mismatch(ids.begin(), end, prompt.begin(), prompt.end()).first - ids.begin();
}

bool Prefix::is_continued_by(const Client& asking, const std::vector<int32_t>& prompt) const {
  if (asking != client) return false;
  const int read = std::min<int>(prompt_size, ids.size()), common = common_start(ids, prompt);
  const bool is_later = int(prompt.size()) > read && common > shared;
  return common + (is_later ? kRewrittenEnd : 0) >= read;
}

// A chat that has gone on may later be cut, so only its system prompt and tools stay pinned.
int Prefix::pinned_in(const std::vector<int32_t>& prompt) const {
  const bool is_later_chat = shared > 0 && int(prompt.size()) > pinned;
  return std::min({pinned, common_start(ids, prompt), is_later_chat ? shared : pinned});
}

KeptPrefixes::Match KeptPrefixes::find(const Client& client, const std::vector<int32_t>& prompt,
                                       int at_least) {
  auto best = kept_.end();
  int size = at_least;
  for (auto kept = kept_.begin(); kept != kept_.end(); ++kept) {
    int usable = kept->usable(client, prompt);
    if (kept->snapshots) usable = last_snapshot(*kept->snapshots, usable);
    if (usable > size) {
      best = kept;
      size = usable;
    }
  }
  if (best == kept_.end()) return {};
  // Every chat starts with the same few tokens, which are no reason to keep the rest.
  if (size >= best->prompt_size / 2 || size >= kBlockTokens) kept_.splice(kept_.end(), kept_, best);
  const auto first = best->blocks.begin();
  return {size,
          int(best->ids.size()),
          {first, first + blocks_for(size)},
          best->snapshots.value_or(Snapshots())};
}

void KeptPrefixes::load(const Match& match, const std::vector<int32_t>& prompt, Engine& engine) {
  if (match.size <= engine.past()) return;
  engine.truncate(engine.is_recurrent() ? 0 : engine.past() / kBlockTokens * kBlockTokens);
  for (int first = engine.past(); first < match.size; first += kBlockTokens) {
    engine.append(&prompt[first], std::min(kBlockTokens, match.size - first),
                  match.blocks[first / kBlockTokens].get(),
                  std::min(kBlockTokens, match.kept_size - first));
  }
  engine.resume(match.snapshots);
}

void KeptPrefixes::keep(Prefix prefix, const Engine& engine, const Match& spared) {
  const int size = prefix.ids.size();
  Kept added{std::move(prefix), {}, {}};
  for (auto kept = kept_.begin(); kept != kept_.end(); ++kept) {
    const int usable = kept->usable(added.client, added.ids);
    const bool resumes = !kept->snapshots || last_snapshot(*kept->snapshots, size) == size;
    if (usable == size && resumes && kept->client == added.client) {  // it is kept already
      kept->pinned = std::max(kept->pinned, added.pinned);
      kept_.splice(kept_.end(), kept_, kept);
      return;
    }
    if (const size_t whole = usable / kBlockTokens; whole > added.blocks.size()) {
      added.blocks.assign(kept->blocks.begin(), kept->blocks.begin() + whole);
    }
  }
  // It takes the place of its own earlier states.
  kept_.remove_if([&](const Kept& kept) {
    if (!kept.is_continued_by(added.client, added.ids)) return false;
    added.pinned = std::max(added.pinned, kept.pinned_in(added.ids));
    return true;
  });

  if (engine.is_recurrent()) {
    added.snapshots = engine.snapshots(kKeptSnapshots);
    while (added.bytes_beside_blocks() > budget_ / 2 && !added.snapshots->empty()) {
      added.snapshots->pop_back();
    }
  }
  int first = added.blocks.size() * kBlockTokens;
  for (; first < size; first += kBlockTokens) {
    const int count = std::min(kBlockTokens, size - first);
    if (!make_room(count * token_bytes_ + added.bytes_beside_blocks(), spared)) break;
    added.blocks.push_back(copy_block(engine.cache(), first, count));
  }
  added.cut_to(std::min(first, size));
  if (added.blocks.empty() || !make_room(added.bytes_beside_blocks(), spared)) return;
  kept_.push_back(std::move(added));
}

KeptPrefixes::Block KeptPrefixes::copy_block(const KvCache& cache, int first, int count) {
  const size_t bytes = count * token_bytes_;
  char* const data = static_cast<char*>(operator new(bytes));
  block_bytes_ += bytes;
  Block block(data, [this, bytes](char* unused) {
    block_bytes_ -= bytes;
    operator delete(unused);
  });
  cache.copy_out(first, count, data);
  return block;
}

bool KeptPrefixes::make_room(size_t bytes, const Match& spared) {
  if (bytes > budget_) return false;
  const auto can_shrink = [&](const Kept& kept) {
    const size_t last = kept.blocks.size() - 1;
    const bool is_spared = last < spared.blocks.size() && spared.blocks[last] == kept.blocks[last];
    return !is_spared && int(last) >= blocks_for(kept.pinned);
  };
  while (used() + bytes > budget_) {
    const auto oldest = std::find_if(kept_.begin(), kept_.end(), can_shrink);
    if (oldest == kept_.end()) return false;
    oldest->blocks.pop_back();
    oldest->cut_to(oldest->blocks.size() * kBlockTokens);
    if (oldest->blocks.empty()) kept_.erase(oldest);
  }
  return true;
}

size_t KeptPrefixes::used() const {
  size_t bytes = block_bytes_;
  for (const Kept& kept : kept_) bytes += kept.bytes_beside_blocks();
  return bytes;
}

}  // namespace qnn_llama

// Copies of the cache of earlier prompts, within a budget of memory.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace qnn_llama {

// Who asks, and which variant of the model answers.
struct Client {
  bool operator==(const Client& other) const {
    return labels == other.labels && variant == other.variant;
  }
  bool operator!=(const Client& other) const { return !(*this == other); }

  std::optional<std::string> labels;  // a request's, and unset for the session's turns
  const Variant* variant = nullptr;
};

// A sequence of tokens that has a cache, and who may use it.
struct Prefix {
  // How many tokens of `prompt` the client `asking` may take from this prefix.
  int usable(const Client& asking, const std::vector<int32_t>& prompt) const;
  // Whether `prompt` is the same chat again or later, so that no one will ask for the rest of this.
  bool is_continued_by(const Client& asking, const std::vector<int32_t>& prompt) const;
  // How many tokens stay pinned in a `prompt` that takes the place of this prefix.
  int pinned_in(const std::vector<int32_t>& prompt) const;

  Client client;
  std::vector<int32_t> ids;
  int prompt_size = 0;  // the rest is the reply
  int shared = 0;       // tokens of the system prompt and tools, which its variant's clients share
  int pinned = 0;       // tokens that came from a save, which are never evicted
};

// The cache is kept in blocks of tokens, and prefixes that start alike share their blocks. When the
// budget is used up, the prefix that was used longest ago loses blocks from its end.
class KeptPrefixes {
 public:
  using Block = std::shared_ptr<char>;
  static constexpr int kBlockTokens = 64;

  // The start of a kept prefix. Its blocks are not evicted while it lives.
  struct Match {
    int size = 0;
    int kept_size = 0;  // of the whole prefix, which tells the size of the last block
    std::vector<Block> blocks;
    Snapshots snapshots;  // of a recurrent model, one of them at `size`
  };

  KeptPrefixes(size_t budget, size_t token_bytes) : budget_(budget), token_bytes_(token_bytes) {}
  KeptPrefixes(const KeptPrefixes&) = delete;

  // The longest start of `prompt` that `client` may use, if that has more than `at_least` tokens.
  Match find(const Client& client, const std::vector<int32_t>& prompt, int at_least);
  // Adds to the engine's cache, which holds a start of `prompt`, the rest of the match.
  static void load(const Match& match, const std::vector<int32_t>& prompt, Engine& engine);
  // Keeps as much of `prefix`, whose tokens are in `engine`, as fits without evicting `spared`.
  void keep(Prefix prefix, const Engine& engine, const Match& spared);
  void clear() { kept_.clear(); }

 private:
  struct Kept : Prefix {
    size_t bytes_beside_blocks() const;
    void cut_to(int size);

    std::vector<Block> blocks;
    std::optional<Snapshots> snapshots;  // set for a recurrent model
  };

  Block copy_block(const KvCache& cache, int first, int count);
  bool make_room(size_t bytes, const Match& spared);
  size_t used() const;

  const size_t budget_, token_bytes_;
  size_t block_bytes_ = 0;  // of all blocks that exist
  std::list<Kept> kept_;    // the one that was used last is last
};

}  // namespace qnn_llama

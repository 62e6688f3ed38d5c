// Feeds tokens through the graphs and keeps their cache. Allocates only when constructed, and for
// the snapshots of a recurrent state.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/kv_cache.h"
#include "engine/planner.h"
#include "engine/program.h"
#include "engine/recurrent_state.h"
#include "engine/rescorer.h"
#include "engine/tree.h"
#include "engine/workspace.h"
#include "file/manifest.h"

namespace qnn_llama {

class Engine {
 public:
  // Starts as the base model, with the prefix in the cache.
  Engine(const Manifest& manifest, Program& program);

  // The tokens in the cache.
  const std::vector<int32_t>& ids() const { return ids_; }
  int past() const { return cache_.size(); }
  int capacity() const { return capacity_; }
  const KvCache& cache() const { return cache_; }
  const std::string& notes() const { return workspace_.notes; }

  const Variant& variant() const { return *variant_; }
  // Copies its factors into the graphs' inputs. A switch leaves only the prefix in the cache.
  void switch_to(const Variant& variant);

  // Runs a step on chunk.count `ids`. They enter the cache only by keep(). It may be quicker
  // if no head is to read its output.
  void run(Chunk chunk, const int32_t* ids, bool for_head = true);
  // Adds the first `count` tokens of the latest step to the cache. Of a step that returns the whole
  // state, that must be all of them.
  void keep(int count);
  // The same for a tree, and for the tokens on the path to one of its rows.
  void run(const Step& step, const Tree& tree);
  void keep(const Tree& tree, int row);
  // Runs a head on tokens `first` and up of the latest step. Returns how many it took: `count`, or
  // as many as the largest head can.
  int run_head(int first, int count);
  // The same on any rows of a head's input, each of hidden_bytes().
  int run_head_on(const char* hidden, int count);
  size_t hidden_bytes() const { return workspace_.hidden_bytes; }
  // The hidden state of one of those tokens, which lasts until the next step or head runs.
  const uint16_t* head_input(int row) const;
  // The logits after one of those tokens, which last until the next head runs. A row is rescored
  // when it is first asked for, so the rows of wrong guesses cost nothing. The candidates come from
  // `mask`, if given.
  uint16_t* logits(int row, const TokenMask* mask = nullptr);
  // The same row as it stands, which is enough to tell its likeliest tokens.
  const uint16_t* estimates(int row) const { return head_output(0, row); }
  // The logits after the prefix alone.
  uint16_t* prefix_logits();

  // Keeps the first `size` tokens or, of a recurrent model, as many as reachable() says.
  void truncate(int size);
  // Replaces the cache by that of the prefix alone, which the file stores.
  void load_prefix();
  // Replaces the cache by a packed one of these tokens, and then does as resume().
  void restore(const std::vector<int32_t>& ids, const char* packed,
               const Snapshots& snapshots = {});
  // Adds `count` tokens, which are the first of a packed cache that has `tokens`. A recurrent model
  // then needs resume().
  void append(const int32_t* ids, int count, const char* packed, int tokens);

  // A recurrent model can go back only to its snapshots. For other models these do nothing.
  bool is_recurrent() const { return !manifest_.recurrent.empty(); }
  // The most tokens, up to `size`, that the cache can be cut to.
  int reachable(int size) const;
  // Takes one here. Beyond the limit, the second oldest goes, since the oldest ends the system
  // prompt.
  void take_snapshot();
  void limit_snapshots(size_t count) { max_snapshots_ = count; }
  // At most `count` of them, by the same rule, and the present state as the last.
  Snapshots snapshots(size_t count) const;
  // Takes its state from the snapshot at past(), which must be there, and keeps the earlier ones.
  void resume(const Snapshots& snapshots);

 private:
  const BoundStep& bound() const { return workspace_.steps.at(step_); }
  template <typename Place>
  void run(const Step& step, const int32_t* ids, int count, bool for_head, Place place);
  uint16_t* head_output(int index, int row) const;

  const Manifest& manifest_;
  const int capacity_;
  Workspace workspace_;
  KvCache cache_;
  RecurrentState state_;
  Snapshots snapshots_;
  size_t max_snapshots_ = 0;
  std::vector<int> rows_;  // of the latest step: their parents, and then those that are kept
  std::optional<Rescorer> rescorer_;
  std::vector<bool> rescored_;  // for each row of the latest head
  std::vector<int32_t> ids_;
  const Step* step_ = nullptr;  // the latest
  const Variant* variant_ = nullptr;
};

}  // namespace qnn_llama

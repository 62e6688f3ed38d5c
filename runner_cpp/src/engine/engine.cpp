#include "engine/engine.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "engine/fill.h"

namespace qnn_llama {
namespace {

std::vector<RecurrentState::Layer> state_layers(const Manifest& manifest,
                                                const Workspace& workspace) {
  const auto buffer = [&](const std::string& name) {
    return reinterpret_cast<uint16_t*>(workspace.buffer(name));
  };
  std::vector<RecurrentState::Layer> layers;
  for (const RecurrentLayer& own : manifest.recurrent) {
    layers.push_back({&own, buffer(own.state), buffer(own.window), buffer(own.update),
                      buffer(own.window_update)});
  }
  return layers;
}

void thin_out(Snapshots& snapshots, size_t count) {
  while (snapshots.size() > count) snapshots.erase(snapshots.begin() + (count > 1));
}

}  // namespace

Engine::Engine(const Manifest& manifest, Program& program)
    : manifest_(manifest),
      capacity_(manifest.cache_slots()),
      workspace_(manifest, program),
      cache_(workspace_.cache(manifest)),
      state_(state_layers(manifest, workspace_)),
      rows_(manifest.steps.back().tokens),
      rescored_(manifest.heads.back().tokens) {
  if (manifest.rescoring) rescorer_.emplace(manifest);
  ids_.reserve(capacity_);
  switch_to(manifest.base());
}

void Engine::switch_to(const Variant& variant) {
  if (std::exchange(variant_, &variant) == &variant) return;
  size_t at = 0;
  for (const auto& [name, bytes] : manifest_.factors) {
    if (variant.adapter.empty()) {
      std::memset(workspace_.buffer(name), Factor::kZero, bytes);
    } else {
      at += variant.factors.copy(workspace_.buffer(name), bytes, at);
    }
  }
  load_prefix();
}

// `place` gives a token's parent row, and its distance from the end of the cache.
template <typename Place>
void Engine::run(const Step& shape, const int32_t* ids, int count, bool for_head, Place place) {
  step_ = &shape;
  const BoundStep& step = bound();
  if (step.mask) cache_.set_slots(shape.slots);
  for (int row = 0; row < shape.tokens; ++row) {
    const int token = std::min(row, count - 1);  // unused rows repeat the last token
    const auto [parent, depth] = place(token);
    step.set_token(row, ids[token], past() + depth);
    rows_[row] = parent;
    if (step.mask) {
      write_mask_row(step.mask, step.mask_bytes, shape, past(), manifest_.mask, row,
                     row == token ? parent : row - 1);
    }
  }
  if (step.ancestors) {
    write_lineage(rows_.data(), count, shape.tokens, step.piece, manifest_.recurrent[0].taps - 1,
                  step.ancestors, step.taps);
  }
  const size_t calls = step.calls.size() - (for_head ? 0 : shape.finish);
  for (size_t i = 0; i < calls; ++i) step.calls[i].run(count);
}

void Engine::run(Chunk chunk, const int32_t* ids, bool for_head) {
  run(*chunk.step, ids, chunk.count, for_head, [](int row) { return std::pair(row - 1, row); });
}

void Engine::run(const Step& step, const Tree& tree) {
  run(step, tree.ids.data(), tree.size, /*for_head=*/true,
      [&](int row) { return std::pair(tree.parents[row], tree.depths[row]); });
}

void Engine::keep(int count) {
  ids_.insert(ids_.end(), bound().ids, bound().ids + count);
  cache_.append(count, step_->tokens);
  std::iota(rows_.begin(), rows_.begin() + count, 0);
  if (count > 0) state_.advance(rows_.data(), count, step_->whole_state);
}

void Engine::keep(const Tree& tree, int row) {
  const int count = tree.depths[row] + 1;
  int path[kMaxTreeSize];
  for (; row >= 0; row = tree.parents[row]) path[tree.depths[row]] = row;
  for (int i = 0; i < count; ++i) ids_.push_back(tree.ids[path[i]]);
  cache_.append(path, count, step_->tokens);
  state_.advance(path, count, step_->whole_state);
}

int Engine::run_head(int first, int count) {
  return run_head_on(bound().output + first * hidden_bytes(), count);
}

int Engine::run_head_on(const char* hidden, int count) {
  size_t index = 0;
  while (index + 1 < manifest_.heads.size() && manifest_.heads[index].tokens < count) ++index;
  count = std::min(count, manifest_.heads[index].tokens);
  const BoundMethod& head = workspace_.heads[index];
  std::memmove(head.inputs[0], hidden, count * hidden_bytes());
  head.run(count);
  std::fill(rescored_.begin(), rescored_.end(), false);
  return count;
}

const uint16_t* Engine::head_input(int row) const {
  return reinterpret_cast<const uint16_t*>(workspace_.heads[0].inputs[0] + row * hidden_bytes());
}

uint16_t* Engine::head_output(int index, int row) const {
  const size_t width = index == 0 ? manifest_.logits.size : manifest_.rescoring->width;
  return reinterpret_cast<uint16_t*>(workspace_.heads[0].outputs[index]) + row * width;
}

uint16_t* Engine::logits(int row, const TokenMask* mask) {
  uint16_t* values = head_output(0, row);
  if (rescorer_ && !rescored_[row]) {
    rescorer_->rescore(values, head_output(1, row), mask);
    rescored_[row] = true;
  }
  return values;
}

uint16_t* Engine::prefix_logits() {
  char* out = workspace_.heads[0].outputs[0];
  variant_->prefix_logits.copy(out, manifest_.logits.count * sizeof(uint16_t));
  return reinterpret_cast<uint16_t*>(out);
}

void Engine::truncate(int size) {
  if (size == past()) return;
  const int kept = reachable(size);
  if (kept == 0 && size > 0 && ids_[0] == manifest_.prefix_id) return load_prefix();
  ids_.resize(kept);
  cache_.truncate(kept);
  resume(Snapshots(snapshots_));
}

void Engine::load_prefix() {
  ids_.assign(1, manifest_.prefix_id);
  cache_.unpack(variant_->prefix_cache.data(), 1);
  snapshots_.clear();
  if (is_recurrent()) state_.unpack(variant_->prefix_state.data());
}

void Engine::restore(const std::vector<int32_t>& ids, const char* packed,
                     const Snapshots& snapshots) {
  ids_.assign(ids.begin(), ids.end());
  cache_.unpack(packed, static_cast<int>(ids.size()));
  resume(snapshots);
}

int Engine::reachable(int size) const {
  return is_recurrent() && size < past() ? last_snapshot(snapshots_, size) : size;
}

void Engine::take_snapshot() {
  if (max_snapshots_ > 0 && past() > 1) snapshots_ = snapshots(max_snapshots_);
}

Snapshots Engine::snapshots(size_t count) const {
  Snapshots all = snapshots_;
  if (is_recurrent() && last_snapshot(all, past()) != past()) {
    all.push_back({past(), std::make_shared<const std::string>(state_.pack())});
  }
  thin_out(all, count);
  return all;
}

void Engine::resume(const Snapshots& snapshots) {
  snapshots_.clear();
  for (const Snapshot& own : snapshots) {
    if (own.position <= past()) snapshots_.push_back(own);
  }
  snapshots_.empty() ? state_.clear() : state_.unpack(snapshots_.back().state->data());
  thin_out(snapshots_, max_snapshots_);
}

void Engine::append(const int32_t* ids, int count, const char* packed, int tokens) {
  ids_.insert(ids_.end(), ids, ids + count);
  cache_.append_packed(packed, count, tokens);
}

}  // namespace qnn_llama

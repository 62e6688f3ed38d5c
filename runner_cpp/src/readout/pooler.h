// Reads texts through the graphs, and pools each one's hidden states. Short texts share a chunk,
// where the mask lets each see only itself. The start that all have in common is read once.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/kv_cache.h"
#include "engine/program.h"
#include "engine/workspace.h"
#include "file/manifest.h"

namespace qnn_llama {

using Sequence = std::vector<int32_t>;
using State = std::vector<float>;  // a pooled one, of the hidden size

class Pooler {
 public:
  Pooler(const Manifest& manifest, Program& program);

  const std::string& notes() const { return workspace_.notes; }
  // The steps that have run so far.
  int steps_run() const { return steps_run_; }

  // No text is empty, or longer than the last of `steps`, which go from the shortest context to the
  // longest. Pooling leaves out each one's first `skipped` tokens. Nothing of them stays for the
  // next call. Throws Error once `cancelled` is set.
  std::vector<State> pool(const std::vector<Sequence>& texts, int skipped,
                          const std::vector<const Step*>& steps,
                          const std::atomic<bool>& cancelled);

 private:
  // A text, as far as it has been read.
  struct Reading {
    const Sequence* ids;
    int lead;  // its first token and that token's repeats, which no ordinary step may run
    int end;   // where to stop
    int done = 0;
    std::vector<std::string> lead_slots = {};  // each packed, until the text has ended
    int first_slot = -1;                       // of its own in the cache, once it is there
    State sum = {};
    float weight = 0;
  };
  // A token of a step. Unless it is the first of its text there, it follows the row before.
  struct Row {
    Reading* text;
    int position;
  };

  int lead_of(const Sequence& ids) const;
  int shared_start(const std::vector<Reading>& texts) const;
  void read(std::vector<Reading>& texts);
  void open(Reading* first, Reading* last);
  Reading* fill_chunk(const Step& step, Reading* first, Reading* last, std::vector<Row>& rows);
  void place(Reading& text);
  void keep_unfinished(const Step& step, const std::vector<Row>& rows);
  void run(const Step& step, const std::vector<Row>& rows);
  void write_mask(const Step& step, const std::vector<Row>& rows) const;
  std::string packed_slot(const Step& step, int row) const;
  void add(Reading& text, int position, const State& normed) const;
  State normed_output(const Step& step, int row) const;

  const Manifest& manifest_;
  const Readout& readout_;
  Workspace workspace_;
  KvCache cache_;
  int steps_run_ = 0;

  // The call in progress.
  std::vector<const Step*> steps_;
  const std::atomic<bool>* cancelled_ = nullptr;
  int skipped_ = 0;
  int shared_ = 0;  // the first slots of the cache, which all texts see
};

}  // namespace qnn_llama

#include "self_test/self_test.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "base/error.h"
#include "engine/engine.h"
#include "self_test/expected.h"
#include "self_test/readout_test.h"
#include "self_test/verdicts.h"

namespace qnn_llama {
namespace {

constexpr int kWrongGuesses = 3;  // beside each right one in a tree

class SelfTest {
 public:
  SelfTest(const Manifest& manifest, const Expected& expected, Engine& engine, Verdicts& verdicts)
      : manifest_(manifest), expected_(expected), engine_(engine), verdicts_(verdicts) {}

  void run() {
    for (const Head& head : manifest_.heads) {
      verdicts_.check("head", cat(" of ", head.tokens), "", [&] { run_head(head); });
    }
    const std::string heads = verdicts_.all_sound() ? "" : "the heads";
    std::set<const Step*> sound;
    for (const Step& step : manifest_.steps) {
      if (verdicts_.check("step", shape(step), heads, [&] { run_step(step); })) sound.insert(&step);
    }
    if (manifest_.opening) {
      const Step* next = sound.empty() ? nullptr : *sound.begin();
      verdicts_.check("opening", " step", heads, [&] { run_opening(next); });
    }
    const Planner planner(manifest_, 0);
    for (const Step& step : manifest_.steps) {
      if (planner.verify(step, 1) != &step) continue;
      verdicts_.check("tree", shape(step), sound.count(&step) ? "" : "its step",
                      [&] { run_tree(step); });
    }
    verdicts_.require_sound();
  }

 private:
  // The stored rows fill it in turn. It runs twice, since a graph's first run may be slow.
  void run_head(const Head& head) {
    const size_t bytes = engine_.hidden_bytes(), stored = expected_.hidden.size() / bytes;
    for (const size_t first : {0, 1}) {
      std::string input;
      for (int row = 0; row < head.tokens; ++row) {
        input += expected_.hidden.substr((first + row) % stored * bytes, bytes);
      }
      verdicts_.note_time(milliseconds([&] { engine_.run_head_on(input.data(), head.tokens); }));
      for (int row = 0; row < head.tokens; ++row) {
        compare(row, expected_.prompt[(first + row) % stored]);
      }
    }
  }

  // First with all its rows in use, and then on the cache that they leave.
  void run_step(const Step& step) {
    engine_.load_prefix();
    verdicts_.note_time(feed(step, &expected_.prompt[0], step.tokens));
    for (int fed = 0; fed < Expected::kFollowing; fed += step.tokens) {
      verdicts_.note_time(
          feed(step, &expected_.prompt[engine_.past() - 1], Expected::kFollowing - fed));
    }
  }

  // The prompt is one path of the tree, and each of its tokens but the root has wrong guesses
  // before it, which it must not see. The tokens after it then read that path from the cache.
  void run_tree(const Step& step) {
    engine_.load_prefix();
    const std::vector<ExpectedRow>& prompt = expected_.prompt;
    Tree tree(prompt[0].id);
    std::vector<const ExpectedRow*> rows = {&prompt[0]};
    int last = 0;
    while (tree.size + 2 <= step.tokens && tree.depths[last] + 2 < last_past(step)) {
      const int depth = tree.depths[last] + 1;
      for (int i = 0; i < kWrongGuesses && tree.size + 1 < step.tokens; ++i) {
        tree.add(last, prompt[prompt.size() - tree.size].id);
        rows.push_back(nullptr);
      }
      last = tree.add(last, prompt[depth].id);
      rows.push_back(&prompt[depth]);
    }
    verdicts_.note_time(milliseconds([&] { engine_.run(step, tree); }));
    read(rows);
    engine_.keep(tree, last);
    feed(step, &prompt[tree.depths[last] + 1], 1);
  }

  // Only a later step shows whether its keys and values are right.
  void run_opening(const Step* next) {
    const std::vector<ExpectedRow>& rows = expected_.opening;
    for (int run = 0; run < 2; ++run) {
      engine_.truncate(0);
      verdicts_.note_time(
          milliseconds([&] { engine_.run(Chunk{&*manifest_.opening, 1}, &rows[0].id); }));
      read({&rows[0]});
    }
    engine_.keep(1);
    if (next && rows.size() > 1) feed(*next, &rows[1], rows.size() - 1);
  }

  static int last_past(const Step& step) { return std::min(step.slots, step.context - 1); }

  // Runs and compares as many of `count` rows as the step takes, and keeps as many as let it run
  // again. Returns the step's time.
  double feed(const Step& step, const ExpectedRow* first, int count) {
    if (engine_.past() > last_past(step)) return INFINITY;
    count = std::min({count, step.tokens, step.context - engine_.past()});
    std::vector<int32_t> ids;
    std::vector<const ExpectedRow*> rows;
    for (const ExpectedRow* row = first; row < first + count; ++row) {
      ids.push_back(row->id);
      rows.push_back(row);
    }
    const double ms = milliseconds([&] { engine_.run(Chunk{&step, count}, ids.data()); });
    read(rows);
    const int kept = std::min(count, last_past(step) - engine_.past());
    if (step.whole_state && 0 < kept && kept < count) engine_.run(Chunk{&step, kept}, ids.data());
    engine_.keep(kept);
    return ms;
  }

  // Compares the first rows of the latest step, except the null ones.
  void read(const std::vector<const ExpectedRow*>& rows) {
    for (size_t first = 0; first < rows.size();) {
      const int count = engine_.run_head(first, rows.size() - first);
      for (int row = 0; row < count; ++row) {
        if (const ExpectedRow* expected = rows[first + row]) compare(row, *expected);
      }
      first += count;
    }
  }

  void compare(int row, const ExpectedRow& expected) {
    verdicts_.note_distance(expected.distance(engine_.logits(row), manifest_.logits));
  }

  const Manifest& manifest_;
  const Expected& expected_;
  Engine& engine_;
  Verdicts& verdicts_;
};

}  // namespace

void self_test(const Model& model, const std::function<std::shared_ptr<Program>()>& open,
               const ResultCallback& on_result) {
  if (model.manifest.readout) return test_readout(model, open, on_result);
  const Expected expected(model);
  std::shared_ptr<Program> program;
  std::optional<Engine> engine;
  const double ms = milliseconds([&] {
    program = open();
    engine.emplace(model.manifest, *program);
  });
  const std::vector<Variant>& variants = model.manifest.variants;
  engine->switch_to(variants[variants.size() > 1]);  // the first adapter, if there is one
  const size_t rows = expected.hidden.size() / engine->hidden_bytes();
  if (rows == 0 || rows > expected.prompt.size()) {
    throw_damaged(model.path, "section 'self_test_hidden' does not match the heads");
  }
  Verdicts verdicts(expected.limit, on_result);
  verdicts.loaded(ms, engine->notes());
  SelfTest(model.manifest, expected, *engine, verdicts).run();
}

}  // namespace qnn_llama

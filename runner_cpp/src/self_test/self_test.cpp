#include "self_test/self_test.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <set>

#include "base/error.h"
#include "engine/engine.h"
#include "self_test/expected.h"

namespace qnn_llama {
namespace {

constexpr int kWrongGuesses = 3;  // beside each right one in a tree

template <typename Action>
double milliseconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return (std::chrono::steady_clock::now() - start) / std::chrono::duration<double, std::milli>(1);
}

std::string shape(const Step& step) {
  return cat(" of ", step.tokens, " at context ", step.context);
}

class SelfTest {
 public:
  SelfTest(const Manifest& manifest, const Expected& expected, Engine& engine,
           const ResultCallback& on_result)
      : manifest_(manifest), expected_(expected), engine_(engine), on_result_(on_result) {}

  void run() {
    for (const Head& head : manifest_.heads) {
      check("head", cat(" of ", head.tokens), "", [&] { run_head(head); });
    }
    const std::string heads = failed_.empty() ? "" : "the heads";
    std::set<const Step*> sound;
    for (const Step& step : manifest_.steps) {
      if (check("step", shape(step), heads, [&] { run_step(step); })) sound.insert(&step);
    }
    if (manifest_.opening) {
      const Step* next = sound.empty() ? nullptr : *sound.begin();
      check("opening", " step", heads, [&] { run_opening(next); });
    }
    const Planner planner(manifest_, 0);
    for (const Step& step : manifest_.steps) {
      if (planner.verify(step, 1) != &step) continue;
      check("tree", shape(step), sound.count(&step) ? "" : "its step", [&] { run_tree(step); });
    }
    if (failed_.empty()) return;
    throw Error(Code::kBackend, "the self-test fails for " + failed_,
                "run python -m llm.doctor --device, which tells a fault of the device from one of "
                "this file");
  }

 private:
  // Reports on one graph, and says whether it is sound. `needs` names what it would need and lacks.
  bool check(const std::string& kind, const std::string& size, const std::string& needs,
             const std::function<void()>& action) {
    Json result = Json::object({{"kind", kind}, {"name", kind + size}, {"verdict", "skip"}});
    bool sound = false;
    if (!needs.empty()) {
      result.set("needs", needs);
    } else {
      distance_ = 0, ms_ = INFINITY;
      try {
        action();
        sound = distance_ <= expected_.limit;
        result.set("ms", ms_);
        result.set("distance", distance_);
        result.set("limit", expected_.limit);
      } catch (const Error& error) {
        if (error.code() != Code::kBackend) throw;
        result.set("error", error.cause());
      }
      result.set("verdict", sound ? "ok" : "fail");
      if (!sound) failed_ += cat(failed_.empty() ? "the " : ", the ", kind, size);
    }
    on_result_(result);
    return sound;
  }

  // The stored rows fill it in turn. It runs twice, since a graph's first run may be slow.
  void run_head(const Head& head) {
    const size_t bytes = engine_.hidden_bytes(), stored = expected_.hidden.size() / bytes;
    for (const size_t first : {0, 1}) {
      std::string input;
      for (int row = 0; row < head.tokens; ++row) {
        input += expected_.hidden.substr((first + row) % stored * bytes, bytes);
      }
      note_time(milliseconds([&] { engine_.run_head_on(input.data(), head.tokens); }));
      for (int row = 0; row < head.tokens; ++row) {
        compare(row, expected_.prompt[(first + row) % stored]);
      }
    }
  }

  // First with all its rows in use, and then on the cache that they leave.
  void run_step(const Step& step) {
    engine_.load_prefix();
    note_time(feed(step, &expected_.prompt[0], step.tokens));
    for (int fed = 0; fed < Expected::kFollowing; fed += step.tokens) {
      note_time(feed(step, &expected_.prompt[engine_.past() - 1], Expected::kFollowing - fed));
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
    note_time(milliseconds([&] { engine_.run(step, tree); }));
    read(rows);
    engine_.keep(tree, last);
    feed(step, &prompt[tree.depths[last] + 1], 1);
  }

  // Only a later step shows whether its keys and values are right.
  void run_opening(const Step* next) {
    const std::vector<ExpectedRow>& rows = expected_.opening;
    for (int run = 0; run < 2; ++run) {
      engine_.truncate(0);
      note_time(milliseconds([&] { engine_.run(Chunk{&*manifest_.opening, 1}, &rows[0].id); }));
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

  void note_time(double ms) { ms_ = std::min(ms_, ms); }

  void compare(int row, const ExpectedRow& expected) {
    distance_ = std::max(distance_, expected.distance(engine_.logits(row), manifest_.logits));
  }

  const Manifest& manifest_;
  const Expected& expected_;
  Engine& engine_;
  const ResultCallback& on_result_;
  std::string failed_;  // their names
  double distance_;     // of the present graph: that of its worst row
  double ms_;           // and its quickest run
};

}  // namespace

void self_test(const Model& model, const std::function<std::shared_ptr<Program>()>& open,
               const ResultCallback& on_result) {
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
  on_result(Json::object({{"kind", "load"},
                          {"name", "load"},
                          {"verdict", "ok"},
                          {"ms", ms},
                          {"notes", engine->notes()}}));
  SelfTest(model.manifest, expected, *engine, on_result).run();
}

}  // namespace qnn_llama

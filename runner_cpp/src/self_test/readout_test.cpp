#include "self_test/readout_test.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "readout/pooler.h"
#include "self_test/verdicts.h"

namespace qnn_llama {
namespace {

struct ExpectedStates {
  explicit ExpectedStates(const Model& model) try {
    const Manifest& manifest = model.manifest;
    const Json json = Json::parse(manifest.section("self_test"));
    limit = json["limit"].number();
    bool sound = json["texts"].array().size() == json["states"].array().size();
    for (const Json& text : json["texts"].array()) {
      Sequence& ids = texts.emplace_back();
      for (const Json& id : text.array()) ids.push_back(id.integer(0, manifest.logits.count - 1));
      for (const Step& step : manifest.steps)
        sound &= !ids.empty() && int(ids.size()) <= step.context;
    }
    for (const Json& state : json["states"].array()) {
      State& own = states.emplace_back();
      for (const Json& value : state.array()) own.push_back(value.number());
      sound &= own.size() == manifest.readout->hidden;
    }
    if (!sound) throw Error(Code::kBadFile, "its texts do not fit the model");
  } catch (const Error& error) {
    throw_damaged(model.path, "the self-test cannot be read: " + error.cause());
  }

  // Of the worst state, over its length.
  double distance(const std::vector<State>& found) const {
    double worst = 0;
    for (size_t text = 0; text < states.size(); ++text) {
      double error = 0, length = 1e-9;
      for (size_t i = 0; i < states[text].size(); ++i) {
        error += std::pow(found[text][i] - states[text][i], 2);
        length += std::pow(states[text][i], 2);
      }
      worst = std::max(worst, std::sqrt(error / length));
    }
    return worst;
  }

  double limit;
  std::vector<Sequence> texts;
  std::vector<State> states;
};

}  // namespace

void test_readout(const Model& model, const std::function<std::shared_ptr<Program>()>& open,
                  const ResultCallback& on_result) {
  const ExpectedStates expected(model);
  std::shared_ptr<Program> program;
  std::optional<Pooler> pooler;
  Verdicts verdicts(expected.limit, on_result);
  const double load_ms = milliseconds([&] { pooler.emplace(model.manifest, *(program = open())); });
  verdicts.loaded(load_ms, pooler->notes());
  const int skipped = model.manifest.readout->prompts.at("").skipped;
  const std::atomic<bool> never = false;
  for (const Step& step : model.manifest.steps) {
    verdicts.check("texts", shape(step), "", [&] {
      std::vector<State> states;
      verdicts.note_time(
          milliseconds([&] { states = pooler->pool(expected.texts, skipped, {&step}, never); }));
      verdicts.note_distance(expected.distance(states));
    });
  }
  verdicts.require_sound();
}

}  // namespace qnn_llama

// Lets the Python tests and benchmark use a Constraint: a JSON request a line on standard input,
// and a JSON answer a line. That of a refused request is the error's message.
//
//   qnn_llama_schema_driver TABLES STOP_ID
#include <algorithm>
#include <ctime>
#include <fstream>
#include <iostream>
#include <random>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "generate/sampler.h"
#include "masks/constraint.h"
#include "masks/reply_matcher.h"

namespace qnn_llama {
namespace {

using Ids = std::vector<int32_t>;

ReplyRules read_rules(const Json& json) {
  ReplyRules rules;
  rules.strict = json.find("strict");
  if (const Json* marks = json.find("thinking")) {
    rules.thinking = {marks->array()[0].string(), marks->array()[1].string()};
    rules.starts_in_thinking = json.find("starts_in_thinking");
  }
  if (const Json* schema = json.find("schema")) {
    rules.content =
        schema->is_string() ? ReplyRules::Content::kJsonObject : ReplyRules::Content::kSchema;
    rules.schema = *schema;
  }
  if (const Json* tools = json.find("tools")) {
    for (const Json& tool : tools->members())
      rules.tools.push_back({tool.key(), tool, rules.strict});
    rules.tool_format = ToolFormat::read(json["format"]);
    using Choice = ReplyRules::ToolChoice;
    const std::string& choice = rules.tool_name = json["choice"].string();
    rules.tool_choice = choice == "none"       ? Choice::kNone
                        : choice == "auto"     ? Choice::kAuto
                        : choice == "required" ? Choice::kRequired
                                               : Choice::kNamed;
    rules.parallel = !json.find("single");
  }
  return rules;
}

template <typename Action>
double milliseconds(Action action) {
  const std::clock_t start = std::clock();
  action();
  return 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

class Driver {
 public:
  Driver(const Tokenizer& tokenizer, int32_t stop)
      : tokenizer_(tokenizer),
        size_(tokenizer.size()),
        stop_(stop),
        constraint_(tokenizer, size_, {stop}),
        sampler_(size_, {size_, size_, 0.001f, 0}),
        noise_(2 * size_) {
    for (uint16_t& logit : noise_) logit = random_() % 4000;
  }

  // How far the masks let these tokens and a stop id come, and what guessing would have saved.
  Json follow(const ReplyRules& rules, const Json& tokens) {
    Ids ids;
    for (const Json& id : tokens.array()) ids.push_back(id.integer());
    ids.push_back(stop_);
    const double start_ms = milliseconds([&] { constraint_.start(rules); });
    std::vector<double> mask_ms;
    double forced_ms = 0;
    size_t at = 0, next_step = 0, guessed = 0, held = 0;
    for (; at < ids.size(); ++at) {
      if (at == next_step) {
        int32_t forced[8];
        size_t count = 0;
        forced_ms += milliseconds([&] { count = constraint_.forced(forced, std::size(forced)); });
        const size_t right =
            std::mismatch(forced, forced + count, ids.begin() + at, ids.end()).first - forced;
        guessed += count, held += right, next_step += right + 1;
      }
      bool allowed = false;
      mask_ms.push_back(milliseconds([&] {
        const TokenMask* mask = constraint_.allowed();
        allowed = !mask || mask->allows(ids[at]);
        if (allowed && ids[at] != stop_) constraint_.accept(ids[at]);
      }));
      if (!allowed) break;
    }
    const std::vector<std::string>& unenforced = constraint_.unenforced();
    return Json::object({{"allowed", at},
                         {"unenforced", Json::array(unenforced.begin(), unenforced.end())},
                         {"guessed", guessed},
                         {"held", held},
                         {"start_ms", start_ms},
                         {"forced_ms", forced_ms},
                         {"mask_ms", Json::array(mask_ms.begin(), mask_ms.end())}});
  }

  // Along these tokens, those for which a mask differs from what the matcher says of their bytes.
  Json audit(const ReplyRules& rules, const Json& tokens) {
    schema::ReplyMatcher matcher;
    schema::ReplyMatcher::State state = matcher.start(rules);
    const auto feed = [&](auto& to, int32_t id) {
      const std::string_view bytes = tokenizer_.bytes(id);
      return std::all_of(bytes.begin(), bytes.end(), [&](char c) { return matcher.step(to, c); });
    };
    constraint_.start(rules);
    Ids wrong;
    for (const Json& next : tokens.array()) {
      const TokenMask* mask = constraint_.allowed();
      for (int32_t id = 0; id < size_; ++id) {
        auto after = state;
        if (!tokenizer_.is_control(id) && mask->allows(id) != feed(after, id)) wrong.push_back(id);
      }
      constraint_.accept(next.integer());
      feed(state, next.integer());
    }
    return Json::array(wrong.begin(), wrong.end());
  }

  // The reply of a model with random logits, or null if it does not end. Ever more often, the model
  // favours the tokens of a random phrase: chance alone would never spell a required key.
  Json sample(const ReplyRules& rules, const std::vector<Json>& phrases) {
    constraint_.start(rules);
    sampler_.configure({1, 0, 1, 0, 1, random_()});
    Ids ids, phrase;
    while (ids.size() < 20000) {
      const auto first = noise_.begin() + random_() % size_;
      std::vector<uint16_t> logits(first, first + size_);
      if (phrase.empty() && random_() % 100 < 20 + ids.size()) {
        for (const Json& id : phrases[random_() % phrases.size()].array())
          phrase.insert(phrase.begin(), id.integer());
      }
      if (!phrase.empty()) logits[phrase.back()] = 20000, phrase.pop_back();
      const int32_t id = sampler_.sample(logits.data(), ids, constraint_.allowed());
      if (id == stop_) return Json::array(ids.begin(), ids.end());
      constraint_.accept(id);
      ids.push_back(id);
    }
    return {};
  }

 private:
  const Tokenizer& tokenizer_;
  const int32_t size_, stop_;
  Constraint constraint_;
  Sampler sampler_;
  std::vector<uint16_t> noise_;
  std::mt19937 random_;
};

void serve(const char* tables_path, int32_t stop) {
  const std::string tables = cat(std::ifstream(tables_path, std::ios::binary).rdbuf());
  const Tokenizer tokenizer(tables.data(), tables.size());
  Driver driver(tokenizer, stop);
  for (std::string line; std::getline(std::cin, line);) {
    const Json request = Json::parse(line);
    const ReplyRules rules = read_rules(request);
    Json answer;
    try {
      if (const Json* tokens = request.find("follow")) {
        answer = driver.follow(rules, *tokens);
      } else if (const Json* audited = request.find("audit")) {
        answer = driver.audit(rules, *audited);
      } else {
        answer = driver.sample(rules, request["phrases"].array());
      }
    } catch (const Error& error) {
      answer = error.what();
    }
    std::cout << answer.text() << '\n';
  }
}

}  // namespace
}  // namespace qnn_llama

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  std::ios::sync_with_stdio(false);
  qnn_llama::serve(argv[1], std::stoi(argv[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

#include "openai/reasoning.h"

#include <utility>

#include "base/bytes.h"

namespace qnn_llama {
namespace {

constexpr std::pair<std::string_view, int> kEfforts[] = {
    {"none", 0},  {"minimal", 64}, {"low", 256}, {"medium", 1024},
    {"high", -1}, {"xhigh", -1},   {"max", -1}};

// Any of these keys takes a switch, an effort, a budget, or an object of the inner keys.
const Fields::Keys kOuterKeys = {"reasoning_effort",
                                 "reasoning",
                                 "think",
                                 "thinking",
                                 "enable_thinking",
                                 "reasoning_budget",
                                 "thinking_budget",
                                 "thinking_token_budget",
                                 "thinking_budget_tokens",
                                 "reasoning_budget_tokens"},
                   kInnerKeys = {"type", "enabled", "effort", "max_tokens", "budget_tokens"};

template <typename Value>
struct Given {
  std::optional<Value> value;
  std::string place;
};

class Reader {
 public:
  void read(const Fields& fields, const Fields::Keys& keys) {
    for (const std::string_view key : keys) {
      const Json* value = fields.find(key);
      if (!value) continue;
      if (value->is_object()) {
        read(fields.object(key, kInnerKeys), kInnerKeys);
      } else if (value->is_string()) {
        read_word(lower_case(value->string()), fields.place(key));
      } else if (value->is_number()) {
        budget_ = {fields.whole(key, -1, -1), fields.place(key)};
      } else {
        switch_ = {fields.boolean(key, true), fields.place(key)};
      }
    }
  }

  Reasoning result() const {
    const int budget = budget_.value.value_or(effort_.value.value_or(-1));
    if (switch_.value == true)
      return {true, budget == 0 && !budget_.value ? -1 : budget, switch_.place};
    if (switch_.value == false) return {false, 0, switch_.place};
    // Clients send a budget of -1 by default, so that alone asks for nothing.
    if (budget_.value.value_or(-1) >= 0) return {budget != 0, budget, budget_.place};
    if (effort_.value) return {effort_.value != 0, *effort_.value, effort_.place};
    return {};
  }

 private:
  void read_word(const std::string& word, const std::string& place) {
    const auto is_among = [&](const Fields::Keys& words) {
      return std::count(words.begin(), words.end(), word) > 0;
    };
    if (is_among({"", "auto", "adaptive", "default"})) return;
    const bool on = is_among({"enabled", "enable", "on", "true"});
    if (on || is_among({"disabled", "disable", "off", "false"})) {
      switch_ = {on, place};
      return;
    }
    for (const auto& [name, budget] : kEfforts) {
      if (word != name) continue;
      effort_ = {budget, place};
      return;
    }
    Fields::refuse(place, cat("is '", word.substr(0, 80), "'"),
                   "use none, minimal, low, medium or high");
  }

  Given<bool> switch_;
  Given<int> effort_, budget_;
};

}  // namespace

Fields::Keys with_reasoning_keys(Fields::Keys others) {
  others.insert(others.end(), kOuterKeys.begin(), kOuterKeys.end());
  others.push_back("chat_template_kwargs");
  return others;
}

Reasoning read_reasoning(const Fields& request) {
  Reader reader;
  reader.read(request, kOuterKeys);
  if (request.find("chat_template_kwargs")) {
    reader.read(request.object("chat_template_kwargs", kOuterKeys), kOuterKeys);
  }
  return reader.result();
}

}  // namespace qnn_llama

#include "schema/strings/automaton.h"

#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "schema/strings/terms.h"

namespace qnn_llama::schema {
namespace {

constexpr size_t kStepsOfOne = 2'000'000, kStepsOfAll = 10'000'000;

}  // namespace

Automaton::Automaton(const std::vector<Pattern>& patterns, size_t& steps, size_t limit) {
  Terms terms(steps, limit);
  Terms::List conditions;
  for (const auto& [source, negated] : patterns) {
    terms.count(source.size());
    const Terms::Term match = terms.search(parse_regex(source));
    conditions += negated ? terms.negated(match) : match;
  }
  const std::vector<char32_t> samples = make_columns(terms);

  using Rest = std::pair<Terms::Term, Terms::Before>;
  std::vector<Rest> rests = {{Terms::kNever, Terms::kOtherCharacter},
                             {terms.all_of(conditions), Terms::kNothing}};
  std::map<Rest, State> states;
  for (size_t state = 0; state < rests.size(); ++state) {
    const auto [term, before] = rests[state];
    const bool ends = terms.derive(term, before, Terms::kEndOfText) == Terms::kAlways;
    shortest_.push_back(ends ? 0 : kUnbounded);
    for (const char32_t sample : samples) {
      const Rest rest = {
          utf8::is_scalar(sample) ? terms.derive(term, before, sample) : Terms::kNever,
          terms.after(sample)};
      if (rest.first == Terms::kNever) {
        table_.push_back(kDead);
        continue;
      }
      const auto [entry, is_new] = states.try_emplace(rest, rests.size());
      if (is_new) rests.push_back(rest);
      table_.push_back(entry->second);
      if (rests.size() > kMaxStates) {
        throw Error(Code::kInvalidArgument, cat("its automaton has over ", kMaxStates, " states"));
      }
    }
  }
  measure();
}

const Automaton& Automaton::any_text() {
  size_t steps = 0;
  static const Automaton any({}, steps, kStepsOfOne);
  return any;
}

// Returns a character of each column.
std::vector<char32_t> Automaton::make_columns(Terms& terms) {
  starts_ = {0, 0xD800, 0xE000, utf8::kCodePoints};  // surrogates are no characters
  for (const CharSet& set : terms.sets()) {
    for (const auto [low, high] : set) starts_.insert(starts_.end(), {low, high + 1});
  }
  std::sort(starts_.begin(), starts_.end());
  starts_.erase(std::unique(starts_.begin(), starts_.end()), starts_.end());

  std::vector<char32_t> samples;
  std::map<std::vector<bool>, uint16_t> columns;  // by the sets that hold their characters
  for (size_t i = 0; i + 1 < starts_.size(); ++i) {
    terms.count(terms.sets().size());
    std::vector<bool> held = {utf8::is_scalar(starts_[i])};
    for (const CharSet& set : terms.sets()) held.push_back(contains(set, starts_[i]));
    const auto [entry, is_new] = columns.try_emplace(std::move(held), samples.size());
    if (is_new) samples.push_back(starts_[i]);
    columns_.push_back(entry->second);
  }
  for (int32_t character = 0; character < 128; ++character) {
    ascii_[character] = columns_[interval(character)];
  }
  width_ = samples.size();
  return samples;
}

// Searches backwards from the states that accept, breadth first.
void Automaton::measure() {
  std::vector<std::vector<State>> sources(shortest_.size());
  std::vector<State> queue;
  for (size_t state = 0; state < shortest_.size(); ++state) {
    if (accepts(state)) queue.push_back(state);
    for (size_t column = 0; column < width_; ++column) {
      sources[table_[state * width_ + column]].push_back(state);
    }
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const State source : sources[queue[i]]) {
      if (shortest_[source] != kUnbounded) continue;
      most_room_needed_ = shortest_[source] = shortest_[queue[i]] + 1;
      queue.push_back(source);
    }
  }
}

Automaton::State Automaton::run(std::u32string_view text) const {
  State state = kStart;
  for (const char32_t character : text) state = next(state, character);
  return state;
}

const Automaton& Automata::of(const std::vector<Pattern>& patterns) {
  std::string key;
  for (const auto& [source, negated] : patterns) {
    key += std::to_string(source.size()) + (negated ? '!' : '=') + source;
  }
  const auto [found, is_new] = entries_.try_emplace(std::move(key));
  Entry& entry = found->second;
  if (is_new) {
    try {
      const size_t limit = std::min(steps_ + kStepsOfOne, kStepsOfAll);
      entry.automaton = std::make_shared<Automaton>(patterns, steps_, limit);
    } catch (const Error& error) {
      entry.failure = steps_ > kStepsOfAll ? "the request has too many patterns" : error.cause();
    }
  }
  if (!entry.automaton) throw Error(Code::kInvalidArgument, entry.failure);
  return *entry.automaton;
}

}  // namespace qnn_llama::schema

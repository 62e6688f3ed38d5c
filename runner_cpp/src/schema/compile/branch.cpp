#include "schema/compile/branch.h"

#include <numeric>
#include <set>

#include "schema/compile/scalar_keywords.h"

namespace qnn_llama::schema {
namespace {

// Null if there is none; a gap then says why.
const Automaton* try_automaton(const std::vector<Pattern>& patterns, const Json* keyword,
                               Workspace& workspace, std::vector<Gap>& gaps) {
  for (const Pattern& pattern : patterns) workspace.charge(2 + pattern.source.size() / 128);
  try {
    return &workspace.options.automata.of(patterns);
  } catch (const Error& error) {
    gaps.push_back({keyword, error.cause()});
    return nullptr;
  }
}

// The keyword of the format, if the conditions are one format and one pattern.
const Json* format_beside_pattern(const std::vector<Clause::Match>& matches) {
  const auto is = [&](size_t i, std::string_view key) {
    return !matches[i].pattern.negated && matches[i].keyword->key() == key;
  };
  for (size_t i = 0; matches.size() == 2 && i < 2; ++i) {
    if (is(i, "format") && is(1 - i, "pattern")) return matches[i].keyword;
  }
  return nullptr;
}

}  // namespace

bool same_scalar(const Json& a, const Json& b) {
  if (a.is_string() && b.is_string()) return a.string() == b.string();
  if (!a.is_number() || !b.is_number() || a.number() != b.number()) return false;
  // Long integers may differ and still round to one double.
  return !a.is_integer() || !b.is_integer() || a.number() == 0 || a.text() == b.text();
}

const Automaton& Strings::automaton(Workspace& workspace, std::vector<Gap>& gaps) const {
  std::vector<Clause::Match> conditions = matches;
  if (length.min > 0) conditions.push_back({{cat("^[^]{", length.min, "}")}, length.min_keyword});
  std::vector<Pattern> patterns;
  for (const Clause::Match& condition : conditions) patterns.push_back(condition.pattern);
  std::vector<Gap> of_all;
  if (const Automaton* all = try_automaton(patterns, nullptr, workspace, of_all)) {
    const Json* format =
        all->can_end(Automaton::kStart, kUnbounded) ? nullptr : format_beside_pattern(matches);
    if (!format) return *all;
    // Zod calls a time without a zone "time" too, and its pattern says what it means.
    gaps.push_back({format, "it contradicts the pattern"});
    Strings rest = *this;
    rest.matches.erase(std::find_if(rest.matches.begin(), rest.matches.end(),
                                    [&](const auto& match) { return match.keyword == format; }));
    return rest.automaton(workspace, gaps);
  }

  patterns.clear();
  const Automaton* most = &Automaton::any_text();
  for (const auto& [pattern, keyword] : conditions) {
    patterns.push_back(pattern);
    const Automaton* more = try_automaton(patterns, keyword, workspace, gaps);
    more ? void(most = more) : patterns.pop_back();
  }
  return *most;
}

bool Strings::contain(std::string_view text, Workspace& workspace, std::vector<Gap>& gaps) const {
  workspace.charge((1 + matches.size()) * (text.size() / 16));
  const Word word = to_word(text);
  const auto holds = [&](const Clause::Match& match) {
    const Automaton* pattern = try_automaton({match.pattern}, match.keyword, workspace, gaps);
    return !pattern || pattern->accepts(pattern->run(word));
  };
  return word.size() >= length.min && word.size() <= length.max &&
         std::all_of(matches.begin(), matches.end(), holds);
}

void Branch::add(const Clause* first) {
  for (Clauses pending = {first}; !pending.empty();) {
    const Clause* clause = pending.back();
    pending.pop_back();
    workspace_->charge(1 + clauses_.size() / 16);
    if (std::count(clauses_.begin(), clauses_.end(), clause)) continue;
    clauses_.push_back(clause);
    types_ &= clause->types;
    if (const Json* value = clause->value) {
      types_ &= !value_ || same_scalar(*value_, *value) ? uint32_t(type_of(*value)) : 0;
      if (!value_) value_ = value;
    }
    workspace_->charge(clause->choices.size() + clause->gaps.size());
    for (const Clause::Choice& choice : clause->choices) choices.push_back(&choice);
    negations.insert(negations.end(), clause->negations.begin(), clause->negations.end());
    pending.insert(pending.end(), clause->all.rbegin(), clause->all.rend());
  }
}

Count Branch::count(Count Clause::* field) const {
  Count count;
  for (const Clause* clause : clauses_) count.narrow(clause->*field);
  return count;
}

void Branch::add_gaps(uint32_t types, std::vector<Gap>& gaps) const {
  for (const Clause* clause : clauses_) {
    for (const Gap& gap : clause->gaps) {
      if (gap.types & types) gaps.push_back(gap);
    }
  }
  for (const Json* keyword : left_out) {
    gaps.push_back({keyword, "the whole schema fits no value, or has too many alternatives"});
  }
}

Numbers Branch::numbers(std::vector<Gap>& gaps) const {
  uint64_t step = 1;
  for (const Clause* clause : clauses_) {
    if (step / std::gcd(step, clause->step) <= Numbers::kMaxStep / clause->step) {
      step = std::lcm(step, clause->step);
    } else {
      gaps.push_back({clause->step_keyword, "the steps have no common multiple of 15 digits"});
    }
  }
  Numbers numbers(types_ & kFractions ? 0 : step);
  for (const Clause* clause : clauses_) {
    workspace_->charge(8 * clause->bounds.size());
    for (const auto [limit, upper, exclusive] : clause->bounds)
      numbers.bound(*limit, upper, exclusive);
  }
  return numbers;
}

Strings Branch::strings() const {
  Strings strings{count(&Clause::length), {}};
  for (const Clause* clause : clauses_) {
    strings.matches.insert(strings.matches.end(), clause->matches.begin(), clause->matches.end());
  }
  return strings;
}

size_t Branch::listed_items() const {
  size_t count = 0;
  for (const Clause* clause : clauses_) count = std::max(count, clause->first_items.size());
  return count;
}

Clauses Branch::item(size_t index) const {
  workspace_->charge(clauses_.size());
  Clauses found;
  for (const Clause* clause : clauses_) {
    const bool listed = index < clause->first_items.size();
    if (const Clause* item = listed ? clause->first_items[index] : clause->other_items)
      found.push_back(item);
  }
  return found;
}

std::vector<Key> Branch::keys() const {
  const std::vector<std::string_view> names = required_keys();
  const std::set<std::string_view> required(names.begin(), names.end());
  std::set<std::string_view> known;
  std::vector<Key> keys;
  const auto add = [&](const std::vector<std::string_view>& more) {
    for (const std::string_view name : more) {
      workspace_->charge(3 + name.size() / 4);
      if (known.insert(name).second) keys.push_back({name, required.count(name) > 0});
    }
  };
  for (const bool declared : {true, false}) {
    for (const Clause* clause : clauses_) {
      if (clause->declares_keys == declared) add(clause->key_order);
    }
  }
  add(names);
  return keys;
}

std::vector<std::string_view> Branch::required_keys() const {
  std::vector<std::string_view> names;
  for (const Clause* clause : clauses_) {
    const auto declares_it = [&](const Clause* other) {
      return other->declares_keys && other->properties.count(clause->discriminator);
    };
    if (!clause->discriminator.empty() &&
        std::any_of(clauses_.begin(), clauses_.end(), declares_it)) {
      names.push_back(clause->discriminator);
    }
    names.insert(names.end(), clause->required.begin(), clause->required.end());
  }
  workspace_->charge(names.size());
  return names;
}

Clauses Branch::property(std::string_view key) const {
  Clauses found;
  for (const Clause* clause : clauses_) {
    workspace_->charge(1 + clause->pattern_properties.size() * (1 + key.size() / 16));
    add_property_clauses(*clause, key, found);
  }
  return found;
}

void add_property_clauses(const Clause& clause, std::string_view key, Clauses& clauses) {
  const size_t before = clauses.size();
  if (const auto listed = clause.properties.find(key); listed != clause.properties.end()) {
    clauses.push_back(listed->second);
  }
  const Word word = clause.pattern_properties.empty() ? Word() : to_word(key);
  for (const auto& [source, keys, value] : clause.pattern_properties) {
    if (keys->accepts(keys->run(word))) clauses.push_back(value);
  }
  if (clauses.size() == before && clause.other_properties)
    clauses.push_back(clause.other_properties);
}

}  // namespace qnn_llama::schema

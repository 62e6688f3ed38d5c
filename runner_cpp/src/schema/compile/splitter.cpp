#include "schema/compile/splitter.h"

#include <utility>

#include "schema/compile/negation.h"

namespace qnn_llama::schema {
namespace {

constexpr int kLevelsToLookAt = 6;

template <typename T>
T take_first(std::vector<T>& list) {
  const T first = list.front();
  list.erase(list.begin());
  return first;
}

}  // namespace

std::vector<Branch> Splitter::split(const Clauses& clauses) {
  Branch branch(workspace_);
  for (const Clause* clause : clauses) branch.add(clause);
  return split(std::move(branch), /*with_negations=*/workspace_.options.exact);
}

// Choices go first. Most negations then rule out nothing that the branch allows, and are dropped:
// so it is with a `oneOf` whose options differ in their type, or in a constant that they require.
std::vector<Branch> Splitter::split(Branch first, bool with_negations) {
  std::vector<Branch> done, open;
  for (open.push_back(std::move(first)); !open.empty();) {
    Branch branch = std::move(open.back());
    open.pop_back();
    if (!branch.types()) continue;
    if (!branch.choices.empty()) {
      const Clause::Choice* choice = take_first(branch.choices);
      choose(branch, *choice, open);
      continue;
    }
    if (!with_negations || branch.negations.empty()) {
      done.push_back(std::move(branch));
      continue;
    }
    const Clause::Negation negation = branch.negations.back();
    branch.negations.pop_back();
    if (may_also_fit(branch, *negation.clause)) {
      choose(branch, {ways_to_fail(negation, branch, *this, workspace_)}, open);
    } else {
      open.push_back(std::move(branch));
    }
  }
  return done;
}

void Splitter::choose(const Branch& branch, const Clause::Choice& choice,
                      std::vector<Branch>& open) {
  const Clauses& options = choice.options;
  for (size_t i = options.size(); i-- > 0;) {
    workspace_.charge(1);
    if (!(branch.types() & options[i]->types)) continue;
    workspace_.charge(8 + branch.clauses().size() + branch.choices.size() +
                      branch.negations.size());
    Branch& chosen = open.emplace_back(branch);
    chosen.add(options[i]);
    if (!choice.one_of) continue;
    if (!workspace_.options.exact) {  // one stands for all, as none is applied
      if (options.size() > 1) chosen.negations.push_back({options[i == 0], choice.one_of});
      continue;
    }
    workspace_.charge(options.size());
    for (size_t other = 0; other < options.size(); ++other) {
      const Json *own = options[i]->value, *theirs = options[other]->value;
      const bool differs = own && theirs && !same_scalar(*own, *theirs);
      if (other != i && !differs) chosen.negations.push_back({options[other], choice.one_of});
    }
  }
}

bool Splitter::may_also_fit(const Branch& branch, const Clause& clause) {
  workspace_.charge(1);
  const Json* value = branch.value();
  if (!(branch.types() & clause.types)) return false;
  if (value && clause.value && !same_scalar(*value, *clause.value)) return false;
  workspace_.charge(branch.clauses().size() + branch.negations.size() / 16);
  Branch both = branch;
  both.negations.clear();
  both.add(&clause);
  return any_has_value(split(std::move(both), /*with_negations=*/false));
}

bool Splitter::any_has_value(const std::vector<Branch>& branches) {
  const auto has_value = [this](const Branch& branch) { return possible_types(branch) != 0; };
  return std::any_of(branches.begin(), branches.end(), has_value);
}

bool Splitter::may_have_value(const Clauses& clauses) {
  if (depth_ == kLevelsToLookAt || !workspace_.options.exact) return true;
  workspace_.charge(2 + clauses.size());
  // While it is being found, a recursive schema counts on having one.
  const auto [entry, is_new] = has_value_.try_emplace(clauses, true);
  if (!is_new) return entry->second;
  ++depth_;
  entry->second = any_has_value(split(clauses));
  --depth_;
  return entry->second;
}

uint32_t Splitter::possible_types(const Branch& branch) {
  uint32_t types = branch.types();
  const Json* value = branch.value();
  std::vector<Gap> unused;
  if (types & kNumbers) {
    const Numbers numbers = branch.numbers(unused);
    if (value ? !numbers.contains(to_word(value->text())) : numbers.empty()) types &= ~kNumbers;
  }
  if (types & kStrings) {
    const Strings strings = branch.strings();
    bool any = strings.length.min <= strings.length.max;
    if (value) {
      any = strings.contain(value->string(), workspace_, unused);
    } else if (any && !strings.matches.empty()) {
      any = strings.automaton(workspace_, unused).can_end(Automaton::kStart, strings.length.max);
    }
    if (!any) types &= ~kStrings;
  }
  if (types & kArrays && !may_be_array(branch)) types &= ~kArrays;
  if (types & kObjects && !may_be_object(branch)) types &= ~kObjects;
  return types;
}

bool Splitter::may_be_array(const Branch& branch) {
  const Count count = branch.count(&Clause::item_count);
  const size_t needed = std::min<size_t>(count.min, branch.listed_items() + 1);
  for (size_t index = 0; index < needed; ++index) {
    if (!may_have_value(branch.item(index))) return false;
  }
  return count.min <= count.max;
}

bool Splitter::may_be_object(const Branch& branch) {
  for (const std::string_view key : branch.required_keys()) {
    if (!may_have_value(branch.property(key))) return false;
  }
  const Count count = branch.count(&Clause::key_count);
  return count.min <= count.max;
}

}  // namespace qnn_llama::schema

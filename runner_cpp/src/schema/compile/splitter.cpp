#include "schema/compile/splitter.h"

#include <set>
#include <utility>

#include "schema/compile/negation.h"

namespace qnn_llama::schema {
namespace {

using Choice = Clause::Choice;

constexpr int kLevelsToLookAt = 6;

// As in a `oneOf` that gives each value of an enum a title.
bool are_distinct_constants(const Clauses& options) {
  std::set<std::string_view> strings;
  std::set<double> numbers;
  return std::all_of(options.begin(), options.end(), [&](const Clause* option) {
    const Json* value = option->value;
    return value && (value->is_string() ? strings.insert(value->string()).second
                                        : numbers.insert(value->number()).second);
  });
}

}  // namespace

std::vector<Branch> Splitter::split(const Clauses& clauses) {
  Branch whole(workspace_);
  for (const Clause* clause : clauses) whole.add(clause);
  const bool exact = workspace_.options.exact;
  std::vector<Branch> branches = split(std::move(whole), /*with_negations=*/exact);
  for (Branch& branch : branches) {
    for (const Clause::Negation& negation : branch.negations)
      branch.left_out.push_back(negation.keyword);
  }
  return branches;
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
      const Choice* choice = branch.choices.front();
      branch.choices.erase(branch.choices.begin());
      // Without this look, a row of choices that exclude each other would multiply.
      if (possible_types(branch)) choose(std::move(branch), *choice, open);
    } else if (with_negations && !branch.negations.empty()) {
      const Clause::Negation negation = branch.negations.back();
      branch.negations.pop_back();
      if (may_also_fit(branch, *negation.clause)) {
        const Choice ways = {ways_to_fail(negation, branch, *this, workspace_)};
        choose(std::move(branch), ways, open);
      } else {
        open.push_back(std::move(branch));
      }
    } else {
      done.push_back(std::move(branch));
    }
  }
  return done;
}

void Splitter::choose(Branch branch, const Choice& choice, std::vector<Branch>& open) {
  const Clauses& options = choice.options;
  workspace_.charge(options.size());
  bool must_exclude = choice.kind == Choice::kOneOf && !are_distinct_constants(options);
  if (!workspace_.options.exact && (must_exclude || choice.kind == Choice::kCondition)) {
    branch.left_out.push_back(choice.keyword);
    if (choice.kind == Choice::kCondition) return open.push_back(std::move(branch));
    must_exclude = false;
  }
  for (size_t i = options.size(); i-- > 0;) {
    if (!(branch.types() & options[i]->types)) continue;
    workspace_.charge(8 + branch.clauses().size() + branch.choices.size() +
                      branch.negations.size() + branch.left_out.size() +
                      (must_exclude ? options.size() : 0));
    Branch& chosen = open.emplace_back(branch);
    chosen.add(options[i]);
    for (size_t other = 0; must_exclude && other < options.size(); ++other) {
      if (other != i) chosen.negations.push_back({options[other], choice.keyword});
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

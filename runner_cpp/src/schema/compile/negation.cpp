#include "schema/compile/negation.h"

#include <utility>

namespace qnn_llama::schema {
namespace {

class Negator {
 public:
  Negator(const Clause::Negation& negation, const Branch& branch, Splitter& splitter,
          Workspace& workspace)
      : clause_(*negation.clause),
        keyword_(negation.keyword),
        branch_(branch),
        splitter_(splitter),
        workspace_(workspace) {}

  Clauses run() {
    fail_type();
    fail_combination();
    for (const Gap& gap : clause_.gaps) way(gap.types).gaps = {gap};
    const uint32_t types = branch_.types() & clause_.types;
    if (types & kNumbers) fail_number();
    if (types & kStrings) fail_string();
    if (types & kArrays) fail_array();
    if (types & kObjects) fail_object();
    return std::move(ways_);
  }

 private:
  Clause& way(uint32_t types) {
    Clause& clause = workspace_.new_clause(types);
    ways_.push_back(&clause);
    return clause;
  }
  const Clause* negated(const Clause* clause) { return workspace_.negated(clause, keyword_); }
  void give_up(uint32_t types, const char* what) {
    way(types).gaps = {{keyword_, cat("it would need ", what), types}};
  }

  void fail_type() {
    uint32_t others = kAllTypes & ~clause_.types;
    if ((others & kNumbers) == kFractions && !branch_.value()) {
      give_up(kFractions, "a number that is no integer");
      others &= ~kFractions;
    }
    if (others) way(others);
  }

  void fail_combination() {
    for (const Clause* part : clause_.all) ways_.push_back(negated(part));
    for (const Clause::Negation& negation : clause_.negations) ways_.push_back(negation.clause);
    for (const auto& [options, kind, keyword] : clause_.choices) {
      workspace_.charge(options.size());
      Clause& none = way(kAllTypes);
      for (const Clause* option : options) none.negations.push_back({option, keyword_});
      for (size_t i = 0; kind == Clause::Choice::kOneOf && i < options.size(); ++i) {
        for (size_t j = 0; j < i; ++j) way(kAllTypes).all = {options[j], options[i]};
      }
    }
  }

  void fail_count(uint32_t type, Count Clause::* field) {
    const Count& count = clause_.*field;
    if (count.min > 0) (way(type).*field).max = count.min - 1;
    if (count.max < kUnbounded) way(type).*field = {count.max + 1, kUnbounded, keyword_};
  }

  void fail_number() {
    if (clause_.value && clause_.value->is_number()) {
      for (const bool upper : {false, true}) way(kNumbers).bounds = {{clause_.value, upper, true}};
    }
    for (const auto [limit, upper, exclusive] : clause_.bounds) {
      way(kNumbers).bounds = {{limit, !upper, !exclusive}};
    }
    if (clause_.step > 1) give_up(kIntegers, "an integer that is no multiple of another");
  }

  void fail_string() {
    if (clause_.value && clause_.value->is_string()) {
      way(kStrings).matches = {{{exact_pattern(clause_.value->string()), true}, keyword_}};
    }
    fail_count(kStrings, &Clause::length);
    for (const auto& [pattern, keyword] : clause_.matches) {
      way(kStrings).matches = {{{pattern.source, !pattern.negated}, keyword}};
    }
  }

  void fail_array() {
    fail_count(kArrays, &Clause::item_count);
    if (clause_.unique_items) give_up(kArrays, "an array with a repeated item");
    const size_t listed = clause_.first_items.size();
    for (size_t index = 0; index < listed; ++index) fail_item(index, clause_.first_items[index]);
    const Clause* others = clause_.other_items;
    if (!others) return;
    const size_t last = std::max(listed, branch_.listed_items());
    for (size_t index = listed; index <= last; ++index) fail_item(index, others);
    // If the later items all fit or all fail, the first of them speaks for all.
    const auto may_fit = [&](const Clause* clause) {
      Clauses both = branch_.item(last);
      both.push_back(clause);
      return splitter_.may_have_value(both);
    };
    if (branch_.count(&Clause::item_count).max > last + 1 && may_fit(others) &&
        may_fit(negated(others))) {
      give_up(kArrays, "an array in which any one item fails a schema");
    }
  }

  void fail_item(size_t index, const Clause* item) {
    workspace_.charge(index);
    Clause& array = way(kArrays);
    array.item_count.min = index + 1;
    array.first_items.assign(index, workspace_.always());
    array.first_items.push_back(negated(item));
  }

  void fail_object() {
    fail_count(kObjects, &Clause::key_count);
    for (const std::string_view key : clause_.required)
      way(kObjects).add_property(key, workspace_.never());
    for (const std::string_view key : clause_.key_order)
      fail_property(key, clause_.properties.at(key));
    const auto constrains = [&](const Clause* part) { return part && part != workspace_.always(); };
    if (constrains(clause_.key_names)) give_up(kObjects, "a key that fails propertyNames");
    if (clause_.pattern_properties.empty() && !constrains(clause_.other_properties)) return;

    const auto is_closed = [&](const Clause* clause) {
      return clause->other_properties == workspace_.never() && clause->pattern_properties.empty();
    };
    const auto closed = std::find_if(branch_.clauses().begin(), branch_.clauses().end(), is_closed);
    if (closed == branch_.clauses().end()) {
      return give_up(kObjects, "an object in which any one key fails a schema");
    }
    for (const std::string_view key : (*closed)->key_order) {
      workspace_.charge(1 + clause_.pattern_properties.size());
      Clauses values;
      add_property_clauses(clause_, key, values);
      // The first is that of `properties`, if the key is listed.
      for (size_t i = clause_.properties.count(key); i < values.size(); ++i)
        fail_property(key, values[i]);
    }
  }

  void fail_property(std::string_view key, const Clause* value) {
    Clauses failing = branch_.property(key);
    failing.push_back(negated(value));
    if (!splitter_.may_have_value(failing)) return;
    Clause& object = way(kObjects);
    object.required = {key};
    object.add_property(key, failing.back());
  }

  const Clause& clause_;
  const Json* const keyword_;
  const Branch& branch_;
  Splitter& splitter_;
  Workspace& workspace_;
  Clauses ways_;
};

}  // namespace

Clauses ways_to_fail(const Clause::Negation& negation, const Branch& branch, Splitter& splitter,
                     Workspace& workspace) {
  return Negator(negation, branch, splitter, workspace).run();
}

}  // namespace qnn_llama::schema

#include "schema/compile/other_keys.h"

#include <utility>

namespace qnn_llama::schema {

OtherKeys::OtherKeys(const Branch& object, Splitter& splitter, Workspace& workspace,
                     std::vector<Gap>& gaps)
    : object_(object), workspace_(workspace), gaps_(gaps) {
  Clauses clauses;
  for (const Clause* clause : object.clauses()) {
    if (clause->key_names) clauses.push_back(clause->key_names);
  }
  for (Branch& branch : splitter.split(clauses)) {
    if (!(branch.types() & kStrings)) continue;
    branch.add_gaps(kStrings, gaps);
    names_.push_back(std::move(branch));
  }
}

bool OtherKeys::allows(std::string_view key) const {
  workspace_.charge(names_.size() / 4);
  return std::any_of(names_.begin(), names_.end(), [&](const Branch& branch) {
    return (!branch.value() || branch.value()->string() == key) &&
           branch.strings().contain(key, workspace_, gaps_);
  });
}

std::vector<std::string_view> OtherKeys::names() const {
  std::vector<std::string_view> names;
  for (const Branch& branch : names_) {
    if (branch.value()) names.push_back(branch.value()->string());
  }
  return names;
}

std::vector<OtherKeys::Group> OtherKeys::groups(bool only_matched) const {
  std::vector<Group> groups;
  for (const Branch& branch : names_) {
    if (!branch.value()) groups.push_back({branch.strings(), {}});
  }
  for (const Clause* clause : object_.clauses()) split_groups(*clause, groups);
  const auto is_left_out = [&](const Group& group) {
    return (only_matched && group.value.empty()) ||
           std::count(group.value.begin(), group.value.end(), workspace_.never());
  };
  groups.erase(std::remove_if(groups.begin(), groups.end(), is_left_out), groups.end());
  return groups;
}

// Each pattern cuts each group in two: the keys that match it, and the others.
void OtherKeys::split_groups(const Clause& clause, std::vector<Group>& groups) const {
  std::vector<Group> done;
  for (const Group& whole : groups) {
    std::vector<Group> parts = {whole};
    for (const Clause::PatternProperty& property : clause.pattern_properties) {
      for (const Group& part : std::exchange(parts, {})) {
        for (const bool negated : {false, true}) {
          workspace_.charge(16);
          Group half = part;
          half.keys.matches.push_back({{property.source->key(), negated}, property.source});
          if (!negated) half.value.push_back(property.value);
          if (half.keys.automaton(workspace_, gaps_)
                  .can_end(Automaton::kStart, half.keys.length.max)) {
            parts.push_back(std::move(half));
          }
        }
      }
    }
    for (Group& part : parts) {
      const bool matches_none = part.value.size() == whole.value.size();
      if (matches_none && clause.other_properties) part.value.push_back(clause.other_properties);
      done.push_back(std::move(part));
    }
  }
  groups = std::move(done);
}

}  // namespace qnn_llama::schema

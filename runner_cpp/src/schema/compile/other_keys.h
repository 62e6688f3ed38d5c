// Sorts the keys that an object does not list by `patternProperties` and `propertyNames`.
#pragma once

#include <string_view>
#include <vector>

#include "schema/compile/splitter.h"

namespace qnn_llama::schema {

class OtherKeys {
 public:
  // Keys whose values have the same clauses.
  struct Group {
    Strings keys;
    Clauses value;
  };

  // What cannot be enforced goes to `gaps`.
  OtherKeys(const Branch& object, Splitter& splitter, Workspace& workspace, std::vector<Gap>& gaps);

  // Whether `propertyNames` allows this key, be it listed or not.
  bool allows(std::string_view key) const;
  // The keys that `propertyNames` spells out.
  std::vector<std::string_view> names() const;
  // All further keys that may come. With `only_matched`, those that match one of the patterns.
  std::vector<Group> groups(bool only_matched) const;

 private:
  void split_groups(const Clause& clause, std::vector<Group>& groups) const;

  const Branch& object_;
  Workspace& workspace_;
  std::vector<Gap>& gaps_;
  std::vector<Branch> names_;  // a key fits one of them
};

}  // namespace qnn_llama::schema

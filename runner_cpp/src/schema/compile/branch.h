// Clauses that hold together for one value, and what they say of it between them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "schema/compile/workspace.h"
#include "schema/numbers.h"

namespace qnn_llama::schema {

bool same_scalar(const Json& a, const Json& b);

// The strings that meet some conditions.
struct Strings {
  // Of the patterns and the least length. Those that cannot be enforced go to `gaps`.
  const Automaton& automaton(Workspace& workspace, std::vector<Gap>& gaps) const;
  bool contain(std::string_view text, Workspace& workspace, std::vector<Gap>& gaps) const;

  Count length;
  std::vector<Clause::Match> matches;
};

struct Key {
  std::string_view name;
  bool required;
};

class Branch {
 public:
  explicit Branch(Workspace& workspace) : workspace_(&workspace) {}

  // Adds a clause and those in its `all`. Their choices and negations are left to the caller.
  void add(const Clause* clause);

  const Clauses& clauses() const { return clauses_; }
  uint32_t types() const { return types_; }
  const Json* value() const { return value_; }
  Count count(Count Clause::* field) const;
  // Those of its clauses for values of `types`, and one for each keyword that is left out.
  void add_gaps(uint32_t types, std::vector<Gap>& gaps) const;

  // Integers, unless the types include fractions. What cannot be enforced goes to `gaps`.
  Numbers numbers(std::vector<Gap>& gaps) const;
  Strings strings() const;

  // From this index on, all items have the same clauses.
  size_t listed_items() const;
  Clauses item(size_t index) const;

  // In order: the declared properties, and then other keys that a clause names.
  std::vector<Key> keys() const;
  std::vector<std::string_view> required_keys() const;
  Clauses property(std::string_view key) const;

  // Not yet applied.
  std::vector<const Clause::Choice*> choices;
  std::vector<Clause::Negation> negations;
  // Keywords that are not applied in full, as the options are not exact.
  std::vector<const Json*> left_out;

 private:
  Workspace* workspace_;
  Clauses clauses_;
  uint32_t types_ = kAllTypes;
  const Json* value_ = nullptr;
};

// Adds what `clause` says of the value under `key`.
void add_property_clauses(const Clause& clause, std::string_view key, Clauses& clauses);

}  // namespace qnn_llama::schema

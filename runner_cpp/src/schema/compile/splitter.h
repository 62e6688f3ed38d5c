// Multiplies choices and negations out, into branches that have neither.
#pragma once

#include <map>
#include <vector>

#include "schema/compile/branch.h"

namespace qnn_llama::schema {

class Splitter {
 public:
  explicit Splitter(Workspace& workspace) : workspace_(workspace) {}

  // A value fits all of `clauses` if it fits one of these.
  std::vector<Branch> split(const Clauses& clauses);

  // These may count a value that does not exist, since they look only a few levels into it.
  uint32_t possible_types(const Branch& branch);
  bool may_have_value(const Clauses& clauses);

 private:
  std::vector<Branch> split(Branch branch, bool with_negations);
  void choose(Branch branch, const Clause::Choice& choice, std::vector<Branch>& open);
  bool may_also_fit(const Branch& branch, const Clause& clause);
  bool any_has_value(const std::vector<Branch>& branches);
  bool may_be_array(const Branch& branch);
  bool may_be_object(const Branch& branch);

  Workspace& workspace_;
  std::map<Clauses, bool> has_value_;
  int depth_ = 0;  // of may_have_value()
};

}  // namespace qnn_llama::schema

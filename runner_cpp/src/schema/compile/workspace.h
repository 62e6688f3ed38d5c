// What the steps of compiling one schema share: its clauses, and a bound on their effort.
#pragma once

#include <deque>
#include <map>

#include "schema/compile/clause.h"
#include "schema/compile/compiler.h"

namespace qnn_llama::schema {

class Workspace {
 public:
  explicit Workspace(const CompileOptions& options) : options(options) { never_.types = 0; }

  void charge(size_t units) {
    if ((options.work += units) > kMaxWork) throw TooManyAlternatives();
  }

  // It lives as long as this object.
  Clause& new_clause(uint32_t types = kAllTypes) {
    charge(sizeof(Clause) / 16);
    clauses_.emplace_back().types = types;
    return clauses_.back();
  }

  const Clause* always() const { return &always_; }
  const Clause* never() const { return &never_; }

  // Each clause has one negation, so that the negation of a recursive schema ends too.
  const Clause* negated(const Clause* clause, const Json* keyword) {
    if (clause == always() || clause == never()) return clause == always() ? never() : always();
    const Clause*& known = negations_[clause];
    if (!known) {
      Clause& negation = new_clause();
      negation.negations = {{clause, keyword}};
      known = &negation;
    }
    return known;
  }

  const CompileOptions options;

 private:
  std::deque<Clause> clauses_;
  Clause always_, never_;
  std::map<const Clause*, const Clause*> negations_;
};

}  // namespace qnn_llama::schema

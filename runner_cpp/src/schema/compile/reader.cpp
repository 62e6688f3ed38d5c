#include "schema/compile/reader.h"

#include <utility>

#include "base/error.h"
#include "schema/compile/scalar_keywords.h"

namespace qnn_llama::schema {
namespace {

using Choice = Clause::Choice;

constexpr int kMaxHops = 64;

[[noreturn]] void fail(const std::string& reason) { throw Error(Code::kInvalidArgument, reason); }

// PHP and Lua write an empty object as [].
const std::vector<Json>& members_of(const Json& keyword) {
  return keyword.is_array() && keyword.array().empty() ? keyword.array() : keyword.members();
}

// Whether other schemas apply to the same value as this one.
bool is_combined(const Json& schema) {
  for (const char* key : {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "if",
                          "dependentSchemas"}) {
    if (schema.find(key)) return true;
  }
  return false;
}

class Reader {
 public:
  Reader(Document& document, Workspace& workspace) : document_(document), workspace_(workspace) {}

  const Clause* read(const Json& root) {
    const Clause* first = clause_of(root);
    for (size_t i = 0; i < queue_.size(); ++i) read_schema(*queue_[i]);
    for (Clause* clause : queue_) cut_cycles(*clause, 0);
    return first;
  }

 private:
  // It is filled in later, so that a schema may refer to itself.
  const Clause* clause_of(const Json& schema) {
    if (schema.is_bool()) return schema.boolean() ? workspace_.always() : workspace_.never();
    if (schema.is_object() && schema.members().empty()) return workspace_.always();
    const Clause*& known = clauses_[&schema];
    if (!known) {
      queue_.push_back(&new_clause());
      queue_.back()->source = &schema;
      known = queue_.back();
    }
    return known;
  }

  Clauses clauses_of(const Json& list) {
    Clauses clauses;
    for (const Json& schema : list.array()) clauses.push_back(clause_of(schema));
    return clauses;
  }

  Clause& new_clause() {
    Clause& clause = workspace_.new_clause();
    unchecked_[&clause] = &clause;
    return clause;
  }

  void read_schema(Clause& outer) {
    const Json& schema = *outer.source;
    if (!schema.is_object()) return outer.gaps.push_back({&schema, "it is not a schema"});
    Clause& clause = is_true(schema.member("nullable")) ? beside_null(outer) : outer;
    for (const Json& keyword : schema.members()) {
      if (keyword.is_null() && keyword.key() != "const") continue;
      try {
        if (!read_combination(schema, keyword, clause) && !read_of_array(schema, keyword, clause) &&
            !read_of_object(schema, keyword, clause)) {
          read_scalar_keyword(schema, keyword, clause);
        }
      } catch (const TooManyAlternatives&) {
        throw;
      } catch (const Error& error) {
        clause.gaps.push_back({&keyword, error.cause()});
      }
    }
  }

  // Returns the clause for all other values.
  Clause& beside_null(Clause& clause) {
    Clause& others = new_clause();
    others.source = clause.source;
    clause.choices.push_back({{&others, &workspace_.new_clause(kNulls)}});
    return others;
  }

  // Each of these returns whether the keyword is one of its own.
  bool read_combination(const Json& schema, const Json& keyword, Clause& clause) {
    const std::string& key = keyword.key();
    if (key == "const") {
      // A scalar stays in the clause itself, where oneOf sees at once that two differ.
      const Clause* value = constant(keyword);
      clause.types &= value->types;
      clause.value = value->value;
      if (keyword.is_array() || keyword.is_object()) clause.all.push_back(value);
    } else if (key == "enum") {
      Clauses options;
      for (const Json& value : keyword.array()) options.push_back(constant(value));
      clause.choices.push_back({std::move(options)});
    } else if (key == "$ref") {
      const Json* target = document_.target(keyword);
      if (!target) fail(cat("'", keyword.string(), "' is not in the schema"));
      clause.all.push_back(clause_of(*target));
    } else if (key == "allOf") {
      for (const Clause* part : clauses_of(keyword)) clause.all.push_back(part);
    } else if (key == "anyOf" || key == "oneOf") {
      clause.choices.push_back(
          {clauses_of(keyword), key == "oneOf" ? Choice::kOneOf : Choice::kAnyOf, &keyword});
    } else if (key == "not") {
      clause.negations.push_back({clause_of(keyword), &keyword});
    } else if (key == "if") {
      read_condition(schema, keyword, clause);
    } else if (key == "$dynamicRef" || key == "$recursiveRef" || key == "extends" ||
               key == "disallow") {
      fail("it is not supported");
    } else {
      return false;
    }
    return true;
  }

  void read_condition(const Json& schema, const Json& condition, Clause& clause) {
    const Json *then = schema.find("then"), *otherwise = schema.find("else");
    if (!then && !otherwise) return;
    Clause &met = new_clause(), &unmet = new_clause();
    met.all = {clause_of(condition)};
    unmet.negations = {{clause_of(condition), &condition}};
    if (then) met.all.push_back(clause_of(*then));
    if (otherwise) unmet.all.push_back(clause_of(*otherwise));
    clause.choices.push_back({{&met, &unmet}, Choice::kCondition, &condition});
  }

  bool read_of_array(const Json& schema, const Json& keyword, Clause& clause) {
    const std::string& key = keyword.key();
    const auto has_old_prefix = [&] { return schema.find("items") && schema["items"].is_array(); };
    if (key == "prefixItems" || (key == "items" && keyword.is_array())) {
      clause.first_items = clauses_of(keyword);
    } else if (key == "items" || (key == "additionalItems" && has_old_prefix())) {
      clause.other_items = clause_of(keyword);
    } else if (key == "unevaluatedItems") {
      read_unevaluated(schema, keyword, kArrays, clause.other_items, clause);
    } else if (key == "contains") {
      clause.gaps.push_back({&keyword, "it is not supported", kArrays});
    } else {
      return false;
    }
    return true;
  }

  bool read_of_object(const Json& schema, const Json& keyword, Clause& clause) {
    const std::string& key = keyword.key();
    if (key == "properties") {
      for (const Json& property : members_of(keyword)) {
        clause.add_property(property.key(), clause_of(property));
        clause.declares_keys = true;
        if (property.is_object() && is_true(property.member("required"))) {
          clause.required.push_back(property.key());
        }
      }
    } else if (key == "patternProperties") {
      for (const Json& property : members_of(keyword)) read_pattern_property(property, clause);
    } else if (key == "additionalProperties") {
      if (!clause.other_properties) clause.other_properties = clause_of(keyword);
    } else if (key == "unevaluatedProperties") {
      if (!schema.find("additionalProperties")) {
        read_unevaluated(schema, keyword, kObjects, clause.other_properties, clause);
      }
    } else if (key == "propertyNames") {
      clause.key_names = clause_of(keyword);
    } else if (key == "dependencies" || key == "dependentRequired" || key == "dependentSchemas") {
      for (const Json& dependency : members_of(keyword)) read_dependency(dependency, clause);
    } else {
      return false;
    }
    return true;
  }

  void read_pattern_property(const Json& property, Clause& clause) try {
    const Automaton& keys = workspace_.options.automata.of({{property.key()}});
    clause.pattern_properties.push_back({&property, &keys, clause_of(property)});
    clause.declares_keys = true;
  } catch (const TooManyAlternatives&) {
    throw;
  } catch (const Error& error) {
    clause.gaps.push_back({&property, error.cause(), kObjects});
    clause.other_properties = workspace_.always();  // any key may be one of the pattern's
  }

  // In a schema that stands alone, it means the items or properties that are not listed.
  void read_unevaluated(const Json& schema, const Json& keyword, Types type, const Clause*& others,
                        Clause& clause) {
    const Clause* value = clause_of(keyword);
    if (value != workspace_.always() && (is_combined(schema) || schema.find("contains"))) {
      clause.gaps.push_back({&keyword, "it stands beside other schemas of the same value", type});
      if (value == workspace_.never()) return;
      value = workspace_.always();
    }
    if (!others) others = value;
  }

  void read_dependency(const Json& dependency, Clause& clause) {
    Clause &absent = new_clause(), &present = new_clause();
    absent.add_property(dependency.key(), workspace_.never());
    present.types = kObjects;
    present.required = {dependency.key()};
    if (dependency.is_array()) {
      for (const Json& name : dependency.array()) present.required.push_back(name.string());
    } else if (dependency.is_string()) {
      present.required.push_back(dependency.string());
    } else {
      present.all = {clause_of(dependency)};
    }
    clause.choices.push_back({{&absent, &present}, Choice::kCondition, &dependency});
  }

  const Clause* constant(const Json& value) {
    Clause& clause = workspace_.new_clause(value.is_number() ? kNumbers : type_of(value));
    if (value.is_number() || value.is_string()) {
      clause.value = &value;
    } else if (value.is_array()) {
      for (const Json& item : value.array()) clause.first_items.push_back(constant(item));
      clause.item_count.min = clause.item_count.max = value.array().size();
    } else if (value.is_object()) {
      for (const Json& member : value.members())
        clause.add_property(member.key(), constant(member));
      clause.required = clause.key_order;
      clause.other_properties = workspace_.never();
    }
    return &clause;
  }

  // A schema that leads back to itself without a step into the value has no meaning.
  void cut_cycles(Clause& clause, int hops) {
    if (!unchecked_.erase(&clause)) return;
    open_.push_back(&clause);
    const auto follow = [&](const Clause*& next) {
      const auto unchecked = unchecked_.find(next);
      const bool is_new = unchecked != unchecked_.end();
      if (is_new && (hops < kMaxHops || !next->source))
        return cut_cycles(*unchecked->second, hops + 1);
      if (!is_new && !std::count(open_.begin(), open_.end(), next)) return;
      Clause& cut = workspace_.new_clause();
      cut.gaps = {{next->source, cat("it refers to itself, or is reached through over ", kMaxHops,
                                     " references")}};
      next = &cut;
    };
    for (const Clause*& part : clause.all) follow(part);
    for (Clause::Negation& negation : clause.negations) follow(negation.clause);
    for (Choice& choice : clause.choices) {
      for (const Clause*& option : choice.options) follow(option);
    }
    open_.pop_back();
  }

  Document& document_;
  Workspace& workspace_;
  std::map<const Json*, const Clause*> clauses_;
  std::vector<Clause*> queue_;
  std::map<const Clause*, Clause*> unchecked_;  // for cycles
  Clauses open_;                                // the way to the one being checked
};

}  // namespace

const Clause* read_clauses(const Json& root, Document& document, Workspace& workspace) {
  return Reader(document, workspace).read(root);
}

}  // namespace qnn_llama::schema

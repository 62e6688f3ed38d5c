// A node stands for a set of schemas that must all hold. Its references are followed, and its
// choices multiplied out, which gives a disjunctive normal form: branches of plain keywords. Each
// branch has a shape for each type. A property or an item is again a set of schemas, one from each
// member of the branch. Equal sets share a node, so a recursive schema ends.
#include "schema/compiler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "schema/document.h"

namespace qnn_llama::schema {
namespace {

// Work counts keywords read, and about 16 bytes of shapes for each unit.
constexpr size_t kMaxWork = 2'000'000, kWorkOfShape = 8;
constexpr int kMaxHops = 64;

const Json kNever(false);

struct Term {
  // A value must fit `json`, equal it, fit one of its items, or equal one of them.
  enum Kind { kSchema, kValue, kAnyOf, kEnum } kind;
  const Json* json;
  int hops = 0;  // references and lists that led here from the node's own terms

  auto key() const { return std::tuple(reinterpret_cast<uintptr_t>(json), kind); }
  bool operator<(const Term& other) const { return key() < other.key(); }
  bool operator==(const Term& other) const { return key() == other.key(); }
};
using Terms = std::vector<Term>;

struct Branch {
  Terms pending;
  std::vector<const Json*> schemas, values;
};

bool same_scalar(const Json& a, const Json& b) {
  if (a.is_string() && b.is_string()) return a.string() == b.string();
  if (!a.is_number() || !b.is_number()) return true;  // types and children tell the others apart
  // Long integers may differ and still round to one double.
  const bool exact = a.is_integer() && b.is_integer() && a.number() != 0;
  return exact ? a.text() == b.text() : a.number() == b.number();
}

class Compiler {
 public:
  Compiler(const Json& root, std::vector<std::vector<Shape>>& nodes, size_t& work)
      : document_(root), nodes_(nodes), work_(work) {}

  void run(Terms terms) {
    node(std::move(terms));
    for (size_t i = 0; i < queue_.size(); ++i) {
      std::vector<Shape> shapes = expand(queue_[i]->first);
      // Sorted here, an enum's words need no sorting for each token.
      std::sort(shapes.begin(), shapes.end(),
                [](const Shape& a, const Shape& b) { return a.text < b.text; });
      nodes_[queue_[i]->second] = std::move(shapes);
    }
  }

 private:
  void charge(size_t units) {
    if ((work_ += units) <= kMaxWork) return;
    throw Error(Code::kInvalidArgument, "it has too many alternatives",
                "use fewer tools, or fewer lists of anyOf and enum that apply to one value");
  }

  Node node(Terms terms) {
    charge(1 + terms.size());
    std::sort(terms.begin(), terms.end());
    terms.erase(std::unique(terms.begin(), terms.end()), terms.end());
    const auto [entry, is_new] = known_.try_emplace(std::move(terms), nodes_.size());
    if (is_new) nodes_.emplace_back(), queue_.push_back(&*entry);
    return entry->second;
  }

  std::vector<Shape> expand(const Terms& terms) {
    std::vector<Shape> shapes;
    for (std::vector<Branch> branches = {{terms, {}, {}}}; !branches.empty();) {
      Branch branch = std::move(branches.back());
      branches.pop_back();
      if (flatten(branch, branches)) add_shapes(branch, shapes);
    }
    return shapes;
  }

  // Works off the pending terms. Returns false if the branch meets `false`, or splits into
  // `others`.
  bool flatten(Branch& branch, std::vector<Branch>& others) {
    while (!branch.pending.empty()) {
      const auto [kind, json, hops] = branch.pending.back();
      branch.pending.pop_back();
      charge(1);
      if (kind == Term::kValue) {
        branch.values.push_back(json);
      } else if (kind != Term::kSchema) {
        for (const Json& choice : json->array()) {
          charge(kWorkOfShape + branch.pending.size() + branch.schemas.size() +
                 branch.values.size());
          others.push_back(branch);
          others.back().pending.push_back(
              {kind == Term::kEnum ? Term::kValue : Term::kSchema, &choice, hops});
        }
        return false;
      } else if (!json->is_bool()) {
        add_schema(*json, hops + 1, branch);
      } else if (!json->boolean()) {
        return false;
      }
    }
    return true;
  }

  void add_schema(const Json& schema, int hops, Branch& branch) {
    document_.check(schema);
    if (hops > kMaxHops) {
      document_.refuse(
          schema, cat("refers to itself, or is reached through over ", kMaxHops, " references"),
          "let a reference recur only inside a property or an item");
    }
    branch.schemas.push_back(&schema);
    const auto add = [&](Term::Kind kind, const Json* json) {
      if (json) branch.pending.push_back({kind, json, hops});
    };
    add(Term::kAnyOf, schema.member("anyOf"));
    add(Term::kEnum, schema.member("enum"));
    add(Term::kValue, schema.member("const"));
    if (const Json* reference = schema.member("$ref")) {
      charge(reference->string().size() / 16);
      add(Term::kSchema, &document_.target(*reference));
    }
    if (const Json* all = schema.member("allOf")) {
      charge(all->array().size());
      for (const Json& part : all->array()) add(Term::kSchema, &part);
    }
  }

  void add_shapes(const Branch& branch, std::vector<Shape>& shapes) {
    uint32_t types = kAllTypes;
    for (const Json* schema : branch.schemas) {
      const Json* type = schema->member("type");
      charge(schema->members().size() + (type && type->is_array() ? type->array().size() : 0));
      if (type) types &= document_.types(*type);
    }
    const Json* value = branch.values.empty() ? nullptr : branch.values[0];
    for (const Json* other : branch.values) {
      if (other->is_string() || other->is_number()) charge(other->text().size() / 4);
      types &= same_scalar(*value, *other) ? uint32_t(type_of(*other)) : 0;
    }
    const auto add = [&](Shape shape) {
      charge(kWorkOfShape);
      shapes.push_back(std::move(shape));
    };
    if (types & kNulls) add({Shape::kLiteral, U"null"});
    if (types & kTrue) add({Shape::kLiteral, U"true"});
    if (types & kFalse) add({Shape::kLiteral, U"false"});
    if (types & (kIntegers | kFractions)) {
      add(value                ? Shape(Shape::kLiteral, to_word(value->text()))
          : types & kFractions ? Shape::kNumber
                               : Shape::kInteger);
      if (value && types == kIntegers && !value->is_integer() &&
          std::abs(value->number()) < 0x1p53) {
        add({Shape::kLiteral, to_word(cat(int64_t(value->number())))});  // 2.0 may be written 2
      }
    }
    if (types & kStrings) add(string(branch, value));
    if (types & kArrays) add(array(branch));
    if (types & kObjects) add(object(branch));
  }

  static void bound(Shape& shape, size_t min, size_t max) {
    shape.min = std::max<size_t>(shape.min, min);
    shape.max = std::min<size_t>(shape.max, max);
  }

  void bound(Shape& shape, const Branch& branch, const char* min_key, const char* max_key) const {
    for (const Json* schema : branch.schemas) {
      const Json *min = schema->member(min_key), *max = schema->member(max_key);
      bound(shape, min ? document_.length(*min) : 0, max ? document_.length(*max) : kUnbounded);
    }
  }

  Shape string(const Branch& branch, const Json* value) const {
    Shape shape = value ? Shape(Shape::kConstant, to_word(value->string())) : Shape::kString;
    bound(shape, branch, "minLength", "maxLength");
    if (value) bound(shape, shape.text.size(), shape.text.size());
    return shape;
  }

  Shape array(const Branch& branch) {
    Shape shape(Shape::kArray);
    bound(shape, branch, "minItems", "maxItems");
    for (const Json* value : branch.values)
      bound(shape, value->array().size(), value->array().size());
    // The first index that nothing lists stands for all the rest.
    for (size_t index = 0;; ++index) {
      charge(branch.schemas.size() + branch.values.size());
      Terms terms;
      bool listed = false;
      const auto take = [&](Term::Kind kind, const Json* list) {
        if (!list || index >= list->array().size()) return false;
        terms.push_back({kind, &list->array()[index]});
        return listed = true;
      };
      for (const Json* value : branch.values) take(Term::kValue, value);
      for (const Json* schema : branch.schemas) {
        const Json* items = schema->member("items");
        if (!take(Term::kSchema, schema->member("prefixItems")) && items)
          terms.push_back({Term::kSchema, items});
      }
      (listed ? shape.first_items.emplace_back() : shape.rest) = node(std::move(terms));
      if (!listed) return shape;
    }
  }

  Shape object(const Branch& branch) {
    // Each member of the branch has a term for the properties that it lists, and one for the rest.
    struct Source {
      std::map<std::string_view, Term> listed;
      const Json* rest;
    };
    std::vector<Source> sources;
    std::map<std::string_view, bool> required;  // for every name; UTF-8 sorts as code points do
    const auto name = [&](const std::string& text) -> bool& {
      charge(3 + text.size() / 4);
      return required[text];
    };
    const auto add = [&](Term::Kind kind, const Json* properties, const Json* rest) {
      sources.push_back({{}, rest});
      if (!properties) return;
      for (const Json& property : properties->members()) {
        sources.back().listed.emplace(property.key(), Term{kind, &property});
        name(property.key()) |= kind == Term::kValue;
      }
    };
    for (const Json* value : branch.values) add(Term::kValue, value, &kNever);
    for (const Json* schema : branch.schemas) {
      add(Term::kSchema, schema->member("properties"), schema->member("additionalProperties"));
      if (const Json* names = schema->member("required")) {
        for (const Json& text : names->array()) name(text.string()) = true;
      }
    }

    const auto value_of = [&](const std::string_view* key) {
      charge(sources.size());
      Terms terms;
      for (const auto& [listed, rest] : sources) {
        if (key && listed.count(*key)) {
          terms.push_back(listed.at(*key));
        } else if (rest) {
          terms.push_back({Term::kSchema, rest});
        }
      }
      return node(std::move(terms));
    };
    Shape shape(Shape::kObject);
    for (const auto& [key, needed] : required)
      shape.properties.push_back({to_word(key), value_of(&key), needed});
    shape.rest = value_of(nullptr);
    return shape;
  }

  Document document_;
  std::vector<std::vector<Shape>>& nodes_;
  size_t& work_;
  std::map<Terms, Node> known_;
  std::vector<const std::pair<const Terms, Node>*> queue_;
};

}  // namespace

void compile(const Json& schema, const Json& also, std::vector<std::vector<Shape>>& nodes,
             size_t& work) {
  Compiler(schema, nodes, work).run({{Term::kSchema, &schema}, {Term::kSchema, &also}});
}

}  // namespace qnn_llama::schema

// A node stands for a list of clauses that must all hold. Their choices and negations are
// multiplied out, which gives a disjunctive normal form: branches of plain keywords. Each branch
// has a shape for each type. A property or an item is again a list of clauses, some from each
// member of the branch. Equal lists share a node, so a recursive schema ends.
#include "schema/compile/compiler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "schema/compile/other_keys.h"
#include "schema/compile/reader.h"
#include "schema/compile/splitter.h"

namespace qnn_llama::schema {
namespace {

using Shapes = std::vector<Shape>;

// Sorted here, an enum's words need no sorting for each token.
void sort_by_text(Shapes& shapes) {
  std::sort(shapes.begin(), shapes.end(),
            [](const Shape& a, const Shape& b) { return a.text < b.text; });
}

Shape counted(Shape::Kind kind, const Count& count) {
  Shape shape(kind);
  shape.min = count.min, shape.max = count.max;
  return shape;
}

// Leaves one spelling of each literal and constant: 2 and 2.0 are one item.
void drop_repeats(Shapes& shapes) {
  std::set<std::pair<Shape::Kind, Word>> words;
  std::set<double> numbers;
  Shapes distinct;
  for (Shape& shape : shapes) {
    bool is_new = shape.kind == Shape::kString || words.emplace(shape.kind, shape.text).second;
    if (shape.kind == Shape::kLiteral) {
      const Json value = Json::parse(std::string(shape.text.begin(), shape.text.end()));
      if (value.is_number()) is_new = numbers.insert(value.number()).second;
    }
    if (is_new) distinct.push_back(std::move(shape));
  }
  shapes = std::move(distinct);
}

class Compiler {
 public:
  Compiler(const CompileOptions& options, std::vector<Shapes>& nodes)
      : workspace_(options), splitter_(workspace_), nodes_(nodes) {}

  std::vector<std::string> run(const Json& schema) {
    Document document(schema);
    Clauses root = {read_clauses(schema, document, workspace_)};
    if (workspace_.options.is_arguments) {
      Clause& arguments = workspace_.new_clause(kObjects);
      arguments.declares_keys = true;
      root.push_back(&arguments);
    }
    node(root);
    for (size_t i = 0; i < queue_.size(); ++i) {
      const auto& [clauses, node] = *queue_[i];
      Shapes shapes = shapes_of(clauses);
      if (shapes.empty() && i > 0 && !workspace_.options.exact) shapes = stand_in(clauses);
      nodes_[node] = std::move(shapes);
    }
    std::vector<std::string> lines;
    std::set<const Json*> named;
    for (const Gap& gap : gaps_) {
      if (!named.insert(gap.part).second) continue;
      lines.push_back(cat(document.place(*gap.part), " cannot be enforced: ", gap.reason));
      workspace_.charge(lines.back().size() / 16);
    }
    return lines;
  }

 private:
  Node node(const Clauses& clauses) {
    workspace_.charge(4 + clauses.size() * (1 + clauses.size() / 16));
    Clauses distinct;  // in their order, which is that of an object's keys
    for (const Clause* clause : clauses) {
      if (clause == workspace_.always() || std::count(distinct.begin(), distinct.end(), clause))
        continue;
      distinct.push_back(clause);
    }
    const auto [entry, is_new] = known_.try_emplace(std::move(distinct), nodes_.size());
    if (is_new) nodes_.emplace_back(), queue_.push_back(&*entry);
    return entry->second;
  }

  bool is_forbidden(const Clauses& clauses) const {
    return std::count(clauses.begin(), clauses.end(), workspace_.never());
  }

  // For clauses that no value fits by mistake, such as an array with the `enum` of its items.
  Shapes stand_in(const Clauses& clauses) {
    if (is_forbidden(clauses) || !clauses[0]->source) return {};
    gaps_.push_back({clauses[0]->source, "no value fits it"});
    return shapes_of({&workspace_.new_clause(clauses[0]->types ? clauses[0]->types : kAllTypes)});
  }

  Shapes shapes_of(const Clauses& clauses) {
    Shapes shapes;
    for (const Branch& branch : splitter_.split(clauses)) add_shapes(branch, shapes);
    sort_by_text(shapes);
    return shapes;
  }

  void add_shapes(const Branch& branch, Shapes& shapes) {
    const uint32_t types = splitter_.possible_types(branch);
    if (!types) return;
    branch.add_gaps(types, gaps_);
    const auto add = [&](Shape shape) {
      workspace_.charge(sizeof(Shape) / 16 + shape.text.size() / 4);
      shapes.push_back(std::move(shape));
    };
    if (types & kNulls) add({Shape::kLiteral, U"null"});
    if (types & kTrue) add({Shape::kLiteral, U"true"});
    if (types & kFalse) add({Shape::kLiteral, U"false"});
    if (types & kNumbers) add(number(branch));
    if (const Json* value = branch.value();
        value && types == kIntegers && !value->is_integer() && std::abs(value->number()) < 0x1p53) {
      add({Shape::kLiteral, to_word(cat(int64_t(value->number())))});  // 2.0 may be written 2
    }
    if (types & kStrings) add(string(branch));
    if (types & kArrays) add(array(branch));
    if (types & kObjects) add(object(branch));
  }

  Shape number(const Branch& branch) {
    const Numbers numbers = branch.numbers(gaps_);
    if (branch.value()) return {Shape::kLiteral, to_word(branch.value()->text())};
    Shape shape(branch.types() & kFractions ? Shape::kNumber : Shape::kInteger);
    const auto narrows = [](const Clause* clause) {
      return !clause->bounds.empty() || clause->step > 1;
    };
    if (std::any_of(branch.clauses().begin(), branch.clauses().end(), narrows)) {
      workspace_.charge(sizeof(Numbers) / 16);
      shape.numbers = std::make_shared<Numbers>(numbers);
    }
    return shape;
  }

  Shape string(const Branch& branch) {
    const Strings strings = branch.strings();
    if (const Json* value = branch.value()) {
      strings.contain(value->string(), workspace_, gaps_);  // for the gaps alone
      return {Shape::kConstant, to_word(value->string())};
    }
    Shape shape = counted(Shape::kString, strings.length);
    if (strings.matches.empty()) return shape;
    const Automaton& pattern = strings.automaton(workspace_, gaps_);
    if (&pattern != &Automaton::any_text()) shape.pattern = &pattern;
    return shape;
  }

  Shape array(const Branch& branch) {
    Shape shape = counted(Shape::kArray, branch.count(&Clause::item_count));
    const size_t listed = branch.listed_items();
    for (size_t index = 0; index < listed; ++index)
      shape.first_items.push_back(node(branch.item(index)));
    shape.rest = node(branch.item(listed));
    for (const Clause* clause : branch.clauses()) {
      if (!clause->unique_items || shape.max <= 1) continue;
      if (listed == 0 && make_unique(branch.item(0), shape)) break;
      gaps_.push_back({clause->unique_items,
                       "the items are neither an enum of scalars, nor strings without a pattern, a "
                       "format and a greatest length"});
    }
    return shape;
  }

  // Only these items are sure to have room for one that is new. They get a node of their own.
  bool make_unique(const Clauses& item, Shape& array) {
    Shapes shapes;
    for (const Branch& branch : splitter_.split(item)) {
      if (branch.types() & (kArrays | kObjects)) return false;
      add_shapes(branch, shapes);
    }
    bool is_endless = false;
    for (Shape& shape : shapes) {
      const bool is_free =
          shape.kind == Shape::kString && !shape.pattern && shape.max == kUnbounded;
      if (!is_free && shape.kind != Shape::kLiteral && shape.kind != Shape::kConstant) return false;
      is_endless |= is_free;
      shape.is_unique = true;
    }
    sort_by_text(shapes);
    drop_repeats(shapes);
    if (!is_endless) array.max = std::min<size_t>(array.max, shapes.size());
    array.rest = nodes_.size();
    nodes_.push_back(std::move(shapes));
    return true;
  }

  Shape object(const Branch& branch) {
    const Count count = branch.count(&Clause::key_count);
    Shape shape = counted(Shape::kObject, count);
    const OtherKeys others(branch, splitter_, workspace_, gaps_);
    std::vector<Key> keys = branch.keys();
    std::set<std::string_view> listed;
    for (const Key& key : keys) listed.insert(key.name);
    for (const std::string_view name : others.names()) {
      if (listed.insert(name).second) keys.push_back({name, false});
    }
    for (const auto& [name, required] : keys) {
      Clauses value = others.allows(name) ? branch.property(name) : Clauses{workspace_.never()};
      if (required && !workspace_.options.exact) allow_required(branch, name, value);
      shape.properties.push_back({to_word(name), node(value), required});
    }

    for (auto& [names, value] : others.groups(/*only_matched=*/has_only_declared(branch))) {
      if (names.matches.empty() && names.length.min == 0 && names.length.max == kUnbounded) {
        shape.rest = node(value);
        continue;
      }
      for (size_t i = 0; shape.min > 0 && i < keys.size(); ++i) {  // a group must add to the count
        names.matches.push_back({{exact_pattern(keys[i].name), true}, count.min_keyword});
      }
      const Automaton& pattern = names.automaton(workspace_, gaps_);
      if (pattern.can_end(Automaton::kStart, names.length.max)) {
        shape.key_groups.push_back({&pattern, names.length.max, node(value)});
      }
    }
    const auto is_required = [](const Key& key) { return key.required; };
    const uint32_t sure =
        std::max<uint32_t>(1, std::count_if(keys.begin(), keys.end(), is_required));
    if (shape.min > sure && !shape.key_groups.empty()) {
      gaps_.push_back({count.min_keyword, "the keys have a pattern or a length"});
      shape.min = sure;
    }
    return shape;
  }

  bool has_only_declared(const Branch& branch) const {
    const Clauses& clauses = branch.clauses();
    const auto declares = [](const Clause* clause) { return clause->declares_keys; };
    const auto names_others = [](const Clause* clause) {
      return clause->key_names && !clause->declares_keys;
    };
    return workspace_.options.is_arguments &&
           std::any_of(clauses.begin(), clauses.end(), declares) &&
           std::none_of(clauses.begin(), clauses.end(), names_others);
  }

  // For a key that is required and forbidden too.
  void allow_required(const Branch& branch, std::string_view key, Clauses& value) {
    if (!is_forbidden(value)) return;
    for (const Clause* clause : branch.clauses()) {
      const auto& required = clause->required;
      if (!clause->source || !std::count(required.begin(), required.end(), key)) continue;
      gaps_.push_back({clause->source, cat("no value fits its required key '", key, "'")});
      value.erase(std::remove(value.begin(), value.end(), workspace_.never()), value.end());
      return;
    }
  }

  Workspace workspace_;
  Splitter splitter_;
  std::vector<Shapes>& nodes_;
  std::map<Clauses, Node> known_;
  std::vector<const std::pair<const Clauses, Node>*> queue_;
  std::vector<Gap> gaps_;
};

}  // namespace

std::vector<std::string> compile(const Json& schema, const CompileOptions& options,
                                 std::vector<Shapes>& nodes) {
  return Compiler(options, nodes).run(schema);
}

}  // namespace qnn_llama::schema

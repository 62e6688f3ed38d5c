#include "reply/unmarked_calls.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace qnn_llama {
namespace {

using schema::Node;
using schema::Schema;
using schema::Shape;

bool fits(const Json& value, Node node, schema::JsonMatcher& matcher) {
  schema::JsonMatcher::State state;
  matcher.start(state, node);
  return matcher.step_over(state, value.text()) && matcher.complete(state);
}

// Sorts the keys of a value and of its parts as a schema has them, where that makes it fit.
class KeySorter {
 public:
  explicit KeySorter(const Schema& schema) : schema_(schema), matcher_(schema) {}

  std::optional<Json> fitted(const Json& value, Node node) {
    if (tries_left_-- <= 0) return std::nullopt;
    if (fits(value, node, matcher_)) return value;
    for (const Shape& shape : schema_.shapes(node)) {
      const std::optional<Json> sorted =
          shape.kind == Shape::kObject && value.is_object() ? object(value, shape)
          : shape.kind == Shape::kArray && value.is_array() ? array(value, shape)
                                                            : std::nullopt;
      if (sorted && fits(*sorted, node, matcher_)) return sorted;
    }
    return std::nullopt;
  }

 private:
  std::optional<Json> object(const Json& value, const Shape& shape) {
    std::vector<std::pair<size_t, Json::Members::value_type>> ranked;
    for (const Json& member : value.members()) {
      const Shape::Property* property = shape.find(schema::to_word(member.key()));
      const std::optional<Json> sorted = property ? fitted(member, property->value) : member;
      if (!sorted) return std::nullopt;
      const size_t rank = property ? property - shape.properties.data() : SIZE_MAX;
      ranked.push_back({rank, {member.key(), *sorted}});
    }
    std::stable_sort(ranked.begin(), ranked.end(),
                     [](const auto& a, const auto& b) { return a.first < b.first; });
    Json::Members members;
    for (auto& [rank, member] : ranked) members.push_back(std::move(member));
    return Json::object(std::move(members));
  }

  std::optional<Json> array(const Json& value, const Shape& shape) {
    Json items = Json::array({});
    for (const Json& item : value.array()) {
      const std::optional<Json> sorted = fitted(item, shape.item(items.array().size()));
      if (!sorted) return std::nullopt;
      items.push_back(*sorted);
    }
    return items;
  }

  const Schema& schema_;
  schema::JsonMatcher matcher_;
  int tries_left_ = 20000;  // nested alternatives would otherwise multiply
};

}  // namespace

std::optional<schema::CallText> read_unmarked_call(const std::string& json,
                                                   const schema::CallRules& rules) try {
  const Json whole = Json::parse(json);
  const Json& call = whole.find("function") ? whole["function"] : whole;
  const Json* given = call.find("arguments") ? call.find("arguments") : call.find("parameters");
  const Json arguments = !given               ? Json::object({})
                         : given->is_string() ? Json::parse(given->string())
                                              : *given;
  const Json plain = Json::object({{"name", call["name"]}, {"arguments", arguments}});
  const std::optional<Json> sorted = KeySorter(*rules.schema).fitted(plain, rules.unmarked);
  if (!sorted) return std::nullopt;
  schema::CallText text;
  text.name = call["name"].string();
  text.arguments = (*sorted)["arguments"].text();
  text.whole = true;
  return text;
} catch (const Error&) {
  return std::nullopt;  // it has no name, or its arguments are no JSON
}

}  // namespace qnn_llama

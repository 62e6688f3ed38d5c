#include "schema/schema.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"
#include "schema/compiler.h"

namespace qnn_llama::schema {

Word to_word(std::string_view text) {
  if (utf8::repaired(text) != text) {
    throw Error(Code::kInvalidArgument, cat("'", utf8::repaired(text), "' is not valid UTF-8"));
  }
  Word word;
  for (size_t at = 0; at < text.size();) word += utf8::next(text, at);
  return word;
}

Node Shape::item(size_t index) const {
  if (index >= max) return kNothing;
  return index < first_items.size() ? first_items[index] : rest;
}

const Shape::Property* Shape::find(std::u32string_view name) const {
  const auto before = [name](const Property& property) { return property.name < name; };
  const auto found = std::partition_point(properties.begin(), properties.end(), before);
  return found != properties.end() && found->name == name ? &*found : nullptr;
}

Node Schema::add(const Json& schema, const std::string& name, Reading reading) try {
  if (const size_t bytes = schema.text().size(); bytes > kMaxBytes) {
    throw Error(Code::kInvalidArgument,
                cat("it has ", bytes, " bytes, and the limit is ", kMaxBytes), "shorten it");
  }
  const Node root = size();
  const Json also = reading.is_arguments ? Json::object({{"type", "object"}}) : Json(true);
  compile(schema, also, nodes_, work_);
  measure(root);
  if (depth(root) > kMaxDepth) {
    throw Error(Code::kInvalidArgument, "no value fits it",
                cat("look for keywords that contradict each other or the type that is needed, and "
                    "for required values that nest more than ",
                    kMaxDepth, " deep"));
  }
  return root;
} catch (const Error& error) {
  throw Error(Code::kInvalidArgument, cat(name, " is refused: ", error.cause()), error.fix());
}

Node Schema::add(std::vector<Shape> shapes) {
  const Node node = size();
  nodes_.push_back(std::move(shapes));
  measure(node);
  return node;
}

// Finds the depths of the nodes from `first` on. Round n settles all of depth n, so the rounds end
// soon, and a node that can only hold itself stays out of reach.
void Schema::measure(Node first) {
  depths_.resize(size(), kMaxDepth + 1);
  for (bool changed = true; changed;) {
    changed = false;
    for (Node node = size(); node-- > first;) {
      for (Shape& shape : nodes_[node]) {
        shape.node = node;
        shape.depth = depth_of(shape);
        changed |= shape.depth < depths_[node];
        depths_[node] = std::min(depths_[node], shape.depth);
      }
    }
  }
}

int Schema::depth_of(const Shape& shape) const {
  if (shape.min > shape.max) return kMaxDepth + 1;
  if (shape.kind != Shape::kArray && shape.kind != Shape::kObject) return 0;
  int inner = 0;
  for (size_t i = 0; i < shape.min && i <= shape.first_items.size(); ++i) {
    inner = std::max(inner, depth(shape.item(i)));
  }
  for (const Shape::Property& property : shape.properties) {
    if (property.required) inner = std::max(inner, depth(property.value));
  }
  return inner + 1;
}

}  // namespace qnn_llama::schema

#include "schema/schema.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "schema/compile/compiler.h"

namespace qnn_llama::schema {
namespace {

constexpr size_t kMaxWastedWork = 6 * kMaxWork;

void sort_names(Shape& shape) {
  shape.by_name.resize(shape.properties.size());
  std::iota(shape.by_name.begin(), shape.by_name.end(), 0);
  std::sort(shape.by_name.begin(), shape.by_name.end(), [&](uint32_t a, uint32_t b) {
    return shape.properties[a].name < shape.properties[b].name;
  });
}

}  // namespace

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
  const auto before = [&](uint32_t index) { return properties[index].name < name; };
  const auto found = std::partition_point(by_name.begin(), by_name.end(), before);
  return found != by_name.end() && properties[*found].name == name ? &properties[*found] : nullptr;
}

Node Schema::add(const Json& schema, const std::string& name, Reading reading) try {
  if (const size_t bytes = schema.text().size(); bytes > kMaxBytes) {
    throw Error(Code::kInvalidArgument,
                cat("it has ", bytes, " bytes, and the limit is ", kMaxBytes), "shorten it");
  }
  std::vector<std::string> gaps;
  const Node root = reading.strict ? attempt(schema, reading.is_arguments, /*exact=*/true, gaps)
                                   : add_leniently(schema, reading.is_arguments, gaps);
  if (root == kNothing) {
    throw Error(Code::kInvalidArgument, "no value fits it",
                cat("look for keywords that contradict each other or the type that is needed, and "
                    "for required values that nest more than ",
                    kMaxDepth, " deep"));
  }
  if (reading.strict && !gaps.empty()) {
    throw Error(Code::kInvalidArgument, gaps[0],
                "change it, or say it in a description. Without `strict`, all else is enforced");
  }
  for (const std::string& gap : gaps) unenforced_.push_back(cat("in ", name, ", ", gap));
  return root;
} catch (const Error& error) {
  throw Error(Code::kInvalidArgument, cat(name, " is refused: ", error.cause()), error.fix());
}

// Gives up more and more of the schema, until some value fits what is left.
Node Schema::add_leniently(const Json& schema, bool is_arguments, std::vector<std::string>& gaps) {
  const char* reason = "no value fits it";
  for (const bool exact : {true, false}) {
    const size_t nodes = size(), work = work_;
    try {
      if (const Node root = attempt(schema, is_arguments, exact, gaps)) return root;
    } catch (const TooManyAlternatives&) {
      reason = "it has too many alternatives";
    }
    nodes_.resize(nodes);
    depths_.resize(nodes);
    wasted_work_ += std::exchange(work_, work) - work;
    if (wasted_work_ > kMaxWastedWork) throw TooManyAlternatives();
  }
  const Json anything = Json::object({{"additionalProperties", true}});
  const Node root = attempt(anything, is_arguments, /*exact=*/false, gaps);
  gaps = {cat("# cannot be enforced: ", reason)};
  return root;
}

// Returns kNothing if no value fits.
Node Schema::attempt(const Json& schema, bool is_arguments, bool exact,
                     std::vector<std::string>& gaps) {
  const Node root = size();
  gaps = compile(schema, {is_arguments, exact, automata_, work_}, nodes_);
  measure(root);
  return depth(root) <= kMaxDepth ? root : kNothing;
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
  for (Node node = first; node < size(); ++node) {
    for (Shape& shape : nodes_[node]) sort_names(shape);
  }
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
  if (shape.kind == Shape::kObject) return depth_of_values(shape) + 1;
  if (shape.kind != Shape::kArray) return 0;
  int inner = 0;
  for (size_t i = 0; i < shape.min && i <= shape.first_items.size(); ++i) {
    inner = std::max(inner, depth(shape.item(i)));
  }
  return inner + 1;
}

// The least depth that has room for an object's required values, and for enough values in all.
int Schema::depth_of_values(const Shape& object) const {
  int inner = 0;
  uint32_t required = 0;
  for (const Shape::Property& property : object.properties) {
    if (property.required) inner = std::max(inner, depth(property.value)), ++required;
  }
  if (required > object.max) return kMaxDepth;
  const auto fits = [&](const auto& part) { return depth(part.value) <= inner; };
  const auto count = [&](const auto& parts) -> size_t {
    return std::count_if(parts.begin(), parts.end(), fits);
  };
  while (required < object.min && inner < std::min(depth(object.rest), kMaxDepth) &&
         count(object.properties) + count(object.key_groups) < object.min) {
    ++inner;
  }
  return inner;
}

}  // namespace qnn_llama::schema

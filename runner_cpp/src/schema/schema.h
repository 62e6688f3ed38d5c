// JSON Schemas, compiled to the shapes that a value may have. See docs/schemas.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "schema/numbers.h"
#include "schema/strings/automaton.h"

namespace qnn_llama::schema {

using Word = std::u32string;  // in code points, in which a schema counts lengths

// Throws Error if `text` is not UTF-8.
Word to_word(std::string_view text);

// A set of values: those that have any of its shapes.
using Node = uint32_t;
constexpr Node kNothing = 0;

// Of a value's nested arrays and objects. Json::parse can read it, even inside a few others.
constexpr int kMaxDepth = Json::kMaxDepth - 4;

struct Shape {
  // A literal is null, true, false or one number, and a constant is one string.
  enum Kind { kLiteral, kConstant, kInteger, kNumber, kString, kArray, kObject };
  struct Property {
    Word name;
    Node value;
    bool required;
  };
  // The keys of some pattern, other than those of the properties.
  struct KeyGroup {
    const Automaton* pattern;
    uint32_t max;  // length
    Node value;
  };

  Shape(Kind kind, Word text = {}) : kind(kind), text(std::move(text)) {}

  Node item(size_t index) const;
  const Property* find(std::u32string_view name) const;

  Kind kind;
  Word text;                               // of a literal or constant
  uint32_t min = 0, max = kUnbounded;      // characters, items or keys
  const Automaton* pattern = nullptr;      // of a string; it then sees to the least length too
  std::shared_ptr<const Numbers> numbers;  // null for all of the kind
  bool is_unique = false;                  // as an array's item, it differs from those before
  std::vector<Node> first_items;
  std::vector<Property> properties;  // in the order in which they come, before any other key
  Node rest = kNothing;              // of other items or keys
  std::vector<KeyGroup> key_groups;  // in place of `rest`, where a key's value depends on its text
  // An object whose first two keys fit this shape must go on to fit it, or another such shape.
  bool is_call = false;

  // Schema sets these.
  Node node = kNothing;
  int depth = kMaxDepth + 1;      // of its shallowest value; above kMaxDepth if it has none
  std::vector<uint32_t> by_name;  // the indices of the properties, sorted by their names
};

// How a schema is to be read.
struct Reading {
  bool strict = false;        // a keyword that cannot be enforced is refused, and not just listed
  bool is_arguments = false;  // of a tool: an object, with only the keys that the schema declares
};

class Schema {
 public:
  static constexpr size_t kMaxBytes = 256 << 10;  // of one schema, without white space

  // Adds the values that fit `schema`, which messages call `name`. Throws
  // Error(Code::kInvalidArgument) if it is too large, and in a strict reading also if no value fits
  // it or a keyword cannot be enforced.
  Node add(const Json& schema, const std::string& name, Reading reading);
  // Adds a set whose shapes use the nodes so far.
  Node add(std::vector<Shape> shapes);

  // A line for each keyword so far that is not enforced, with its schema's name and its place.
  const std::vector<std::string>& unenforced() const { return unenforced_; }

  size_t size() const { return nodes_.size(); }
  const std::vector<Shape>& shapes(Node node) const { return nodes_[node]; }
  int depth(Node node) const { return depths_[node]; }

 private:
  Node add_leniently(const Json& schema, bool is_arguments, std::vector<std::string>& gaps);
  Node attempt(const Json& schema, bool is_arguments, bool exact, std::vector<std::string>& gaps);
  void measure(Node first);
  int depth_of(const Shape& shape) const;
  int depth_of_values(const Shape& object) const;

  std::vector<std::vector<Shape>> nodes_{1};
  std::vector<int> depths_{kMaxDepth + 1};
  std::vector<std::string> unenforced_;
  Automata automata_;
  size_t work_ = 0, wasted_work_ = 0;  // on the nodes so far, and on attempts that were dropped
};

}  // namespace qnn_llama::schema

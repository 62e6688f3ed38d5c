// The values of a template, with the meaning that Python and Jinja give them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "jinja/text.h"

namespace qnn_llama::jinja {

enum class Type {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kText,
  kList,
  kTuple,
  kGenerator,  // what filters such as `select` give: a list that is true even if empty
  kDict,
  kLoop,
  kNamespace,
  kMacro,
  kFunction,
};

struct Value;
using Values = std::vector<Value>;

// Immutable, and cheap to copy.
struct Value {
  Value() = default;
  explicit Value(Type type, int64_t integer = 0) : type(type), integer(integer) {}
  Value(Type type, Values items);
  Value(Text text);
  static Value of_bool(bool value) { return Value(Type::kBool, value); }
  static Value of_int(int64_t value) { return Value(Type::kInt, value); }
  static Value of_float(double value);
  static Value of_json(const Json& json, Source source);
  static Value undefined(const Value& name);

  bool is(Type other) const { return type == other; }
  bool is_given() const { return type > Type::kNone; }
  bool is_whole() const { return is(Type::kBool) || is(Type::kInt); }
  bool is_number() const { return is_whole() || is(Type::kFloat); }
  bool is_sequence() const { return is(Type::kList) || is(Type::kTuple); }
  bool is_true() const;

  // Each fails for a value of another type.
  int64_t whole() const;
  double number() const;
  const Text& text() const;
  const Values& pairs() const;  // of a dict
  [[noreturn]] void fail_as(const std::string& wanted) const;

  Type type = Type::kUndefined;
  int depth = 0;        // of nested lists and dicts
  int64_t integer = 0;  // also the index of a loop's item, a namespace or a macro
  double real = 0;
  // Also the name of a function or of what is undefined, and the digits of an integer of over 64
  // bits, which otherwise counts as a float.
  std::shared_ptr<const Text> chars;
  std::shared_ptr<const Values> items;  // a dict has keys and values in turn
};

bool equal(const Value& a, const Value& b);
bool less(const Value& a, const Value& b);
// Jinja's binary operators, by their symbols, but for `and` and `or`.
Value operate(std::string_view symbol, const Value& a, const Value& b);

Values iterate(const Value& value);
size_t length(const Value& value);
const Value* find_key(const Values& pairs, const Value& key);
void set_key(Values& pairs, const Value& key, const Value& value);
Value attribute(const Value& object, const Value& name);  // object.name
Value item(const Value& object, const Value& key);        // object[key]
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace qnn_llama::jinja

#include "jinja/value.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "jinja/builtins.h"
#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

Value method_of_dict(const Value& object, const Value& name) {
  if (object.is(Type::kDict) && name.is(Type::kText)) {
    const std::string word = name.text().utf8();
    if (word == "items" || word == "keys" || word == "values" || word == "get") {
      return Value(Type::kFunction);
    }
  }
  return Value::undefined(name);
}

Value attribute_of_loop(const Value& loop, const Value& name) {
  const std::string word = name.text().utf8();
  const int64_t at = loop.integer, size = loop.items->size();
  if (word == "index0" || word == "index") return Value::of_int(at + (word == "index"));
  if (word == "revindex" || word == "revindex0")
    return Value::of_int(size - at - (word != "revindex"));
  if (word == "first") return Value::of_bool(at == 0);
  if (word == "last") return Value::of_bool(at + 1 == size);
  if (word == "length") return Value::of_int(size);
  if (word == "previtem" && at > 0) return (*loop.items)[at - 1];
  if (word == "nextitem" && at + 1 < size) return (*loop.items)[at + 1];
  return Value::undefined(name);
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is(Type::kText)) return whole.text().find(part.text()) != Text::kNowhere;
  const Values items = iterate(whole);
  return std::any_of(items.begin(), items.end(), [&](const Value& x) { return equal(x, part); });
}

// `times` copies of the texts or sequences in `parts`, joined.
Value joined(std::initializer_list<Value> parts, int64_t times) {
  const Value& first = *parts.begin();
  Text text;
  Values items;
  for (; times > 0; --times) {
    for (const Value& part : parts) {
      if (part.type != first.type) part.fail_as("like the value that it is added to");
      Rendering::count_steps(1 + (part.is_sequence() ? part.items->size() : 0));
      if (part.is_sequence()) {
        items.insert(items.end(), part.items->begin(), part.items->end());
      } else {
        text.add(part.text());
      }
    }
  }
  return first.is_sequence() ? Value(first.type, std::move(items)) : Value(std::move(text));
}

Value calculate(std::string_view symbol, const Value& a, const Value& b) {
  const double x = a.number(), y = b.number();
  const bool divides = symbol == "/" || symbol == "//" || symbol == "%";
  if (divides && y == 0) fail("it divides by zero");
  if (symbol == "/") return Value::of_float(x / y);
  if (a.is_whole() && b.is_whole()) {
    const int64_t i = a.integer, j = b.integer;
    int64_t result = 0;
    if (symbol == "+" && !__builtin_add_overflow(i, j, &result)) return Value::of_int(result);
    if (symbol == "-" && !__builtin_sub_overflow(i, j, &result)) return Value::of_int(result);
    if (symbol == "*" && !__builtin_mul_overflow(i, j, &result)) return Value::of_int(result);
    if (divides && i != INT64_MIN) {
      const bool rounded_up = i % j != 0 && (i < 0) != (j < 0);  // Python rounds down
      return Value::of_int(symbol == "%" ? i % j + rounded_up * j : i / j - rounded_up);
    }
  } else if (symbol == "+" || symbol == "-" || symbol == "*") {
    return Value::of_float(symbol == "+" ? x + y : symbol == "-" ? x - y : x * y);
  }
  fail_unsupported(cat("the operator '", symbol, "' on ", x, " and ", y));
}

}  // namespace

Value::Value(Type type, Values parts) : type(type) {
  Rendering::count_steps(1 + parts.size());
  for (const Value& part : parts) depth = std::max(depth, part.depth);
  if (++depth > kMaxValueDepth) fail(cat("a value is more than ", kMaxValueDepth, " levels deep"));
  items = std::make_shared<const Values>(std::move(parts));
}

Value::Value(Text text) : type(Type::kText), chars(std::make_shared<const Text>(std::move(text))) {
  Rendering::count_steps(2);
}

Value Value::of_float(double value) {
  Value result(Type::kFloat);
  result.real = value;
  return result;
}

Value Value::of_json(const Json& json, Source source) {
  if (json.is_null()) return Value(Type::kNone);
  if (json.is_bool()) return of_bool(json.boolean());
  if (json.is_string()) return Text(json.string(), source);
  if (json.is_number()) {
    Value result = of_float(json.number());
    if (!json.is_integer()) return result;
    const std::string digits = json.text();
    int64_t whole = 0;
    const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), whole);
    if (read.ec == std::errc()) return of_int(whole);
    result.chars = Value(Text(digits, source)).chars;
    return result;
  }
  Values parts;
  for (const Json& part : json.is_array() ? json.array() : json.members()) {
    if (json.is_object()) parts.push_back(Text(part.key(), source));
    parts.push_back(of_json(part, source));
  }
  return {json.is_array() ? Type::kList : Type::kDict, std::move(parts)};
}

Value Value::undefined(const Value& name) {
  Value result;
  result.chars = name.chars;
  return result;
}

bool Value::is_true() const {
  if (is_number()) return number() != 0;
  if (is(Type::kText) || is_sequence() || is(Type::kDict)) return length(*this) != 0;
  return is_given();
}

void Value::fail_as(const std::string& wanted) const {
  static constexpr const char* kNames[] = {
      "a value", "none",        "a boolean", "an integer", "a float",     "a string", "a list",
      "a tuple", "a generator", "a dict",    "a loop",     "a namespace", "a macro",  "a function"};
  const char* name = kNames[static_cast<int>(type)];
  if (!is(Type::kUndefined)) fail(cat(name, " is not ", wanted));
  fail((chars ? "'" + chars->part(0, 80).utf8() + "'" : name) + " is undefined");
}

int64_t Value::whole() const {
  if (!is_whole()) fail_as("an integer");
  return integer;
}

double Value::number() const {
  if (!is_number()) fail_as("a number");
  return is_whole() ? static_cast<double>(integer) : real;
}

const Text& Value::text() const {
  if (!is(Type::kText)) fail_as("a string");
  return *chars;
}

const Values& Value::pairs() const {
  if (!is(Type::kDict)) fail_as("a dict");
  return *items;
}

bool equal(const Value& a, const Value& b) {
  Rendering::count_characters(4);
  if (a.is_number() && b.is_number() && a.type != b.type) return a.number() == b.number();
  if (a.type != b.type) return false;
  if (a.is(Type::kText)) return a.text().compare(b.text()) == 0;
  if (!a.items) return a.integer == b.integer && a.real == b.real;
  const Values &x = *a.items, &y = *b.items;
  if (x.size() != y.size()) return false;
  if (!a.is(Type::kDict)) return std::equal(x.begin(), x.end(), y.begin(), equal);
  for (size_t i = 0; i < x.size(); i += 2) {
    const Value* other = find_key(y, x[i]);
    if (!other || !equal(x[i + 1], *other)) return false;
  }
  return true;
}

bool less(const Value& a, const Value& b) {
  Rendering::count_characters(4);
  if (a.is(Type::kText)) return a.text().compare(b.text()) < 0;
  return a.is_whole() && b.is_whole() ? a.integer < b.integer : a.number() < b.number();
}

Value operate(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "==" || symbol == "!=") return Value::of_bool(equal(a, b) == (symbol == "=="));
  if (symbol == "<" || symbol == ">=") return Value::of_bool(less(a, b) == (symbol == "<"));
  if (symbol == ">" || symbol == "<=") return Value::of_bool(less(b, a) == (symbol == ">"));
  if (symbol == "in" || symbol == "not in")
    return Value::of_bool(contains(b, a) == (symbol == "in"));
  if (symbol == "~") return joined({str(a), str(b)}, 1);
  if (a.is(Type::kText) && symbol == "%") {
    return percent_format(a.text(), b.is(Type::kTuple) ? *b.items : Values{b});
  }
  if (a.is(Type::kText) || a.is_sequence()) {
    if (symbol == "+") return joined({a, b}, 1);
    if (symbol == "*") return joined({a}, b.whole());
  }
  if (symbol == "*" && a.is_whole() && !b.is_number()) return joined({b}, a.integer);
  return calculate(symbol, a, b);
}

size_t length(const Value& value) {
  if (value.is(Type::kUndefined)) return 0;
  if (value.is(Type::kDict)) return value.items->size() / 2;
  return value.is_sequence() ? value.items->size() : value.text().size();
}

Values iterate(const Value& value) {
  Values items;
  if (value.is(Type::kText)) {
    for (size_t i = 0; i < length(value); ++i) items.push_back(value.text().part(i, i + 1));
  } else if (value.is(Type::kDict)) {
    for (size_t i = 0; i < length(value); ++i) items.push_back(value.pairs()[2 * i]);
  } else if (value.is_sequence() || value.is(Type::kGenerator)) {
    items = *value.items;
  } else if (!value.is(Type::kUndefined)) {
    value.fail_as("iterable");
  }
  Rendering::count_characters(4 * items.size());
  return items;
}

const Value* find_key(const Values& pairs, const Value& key) {
  for (size_t i = 0; i < pairs.size(); i += 2) {
    if (equal(pairs[i], key)) return &pairs[i + 1];
  }
  return nullptr;
}

void set_key(Values& pairs, const Value& key, const Value& value) {
  if (const Value* old = find_key(pairs, key)) {
    pairs[old - pairs.data()] = value;
  } else {
    pairs.insert(pairs.end(), {key, value});
  }
}

// In Jinja `a.b` and `a["b"]` differ only in whether a method or a key is tried first.
Value attribute(const Value& object, const Value& name) {
  const Value method = method_of_dict(object, name);
  return method.is_given() ? method : item(object, name);
}

Value item(const Value& object, const Value& key) {
  if (object.is(Type::kUndefined)) object.fail_as("");
  if (object.is(Type::kLoop)) return attribute_of_loop(object, key);
  if (object.is(Type::kDict)) {
    if (const Value* found = find_key(object.pairs(), key)) return *found;
  } else if (key.is_whole() && (object.is_sequence() || object.is(Type::kText))) {
    const int64_t size = length(object), at = key.integer + (key.integer < 0 ? size : 0);
    if (at >= 0 && at < size) {
      return object.is_sequence() ? (*object.items)[at] : object.text().part(at, at + 1);
    }
  }
  return method_of_dict(object, key);
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = object.is_sequence() ? object.items->size() : object.text().size();
  const int64_t by = step.is_given() ? std::clamp(step.whole(), -size - 1, size + 1) : 1;
  if (by == 0) fail("a slice has the step 0");
  const int64_t low = by < 0 ? -1 : 0, high = size + low;
  const auto bound = [&](const Value& given, int64_t otherwise) {
    if (given.is(Type::kNone)) return otherwise;
    return std::clamp(given.whole() + (given.whole() < 0 ? size : 0), low, high);
  };
  const int64_t end = bound(stop, by < 0 ? low : high);
  Text text;
  Values items;
  for (int64_t at = bound(start, by < 0 ? high : low); by < 0 ? at > end : at < end; at += by) {
    object.is_sequence() ? items.push_back((*object.items)[at]) : text.add(object.text()[at]);
  }
  return object.is_sequence() ? Value(object.type, std::move(items)) : Value(std::move(text));
}

}  // namespace qnn_llama::jinja

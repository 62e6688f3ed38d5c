// Jinja's filters and tests.
#include <algorithm>
#include <cmath>
#include <locale>
#include <sstream>

#include "jinja/builtins.h"
#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

Value method(const char* name, Values arguments) {
  return call_method(name, {std::move(arguments), {}});
}

// Follows a path such as "function.name". Without a path it is the value itself.
Value follow(Value value, const Value& path) {
  if (!path.is(Type::kText)) return path.is_given() ? item(value, path) : value;
  for (const Value& key : iterate(method("split", {path, Text(".")}))) value = item(value, key);
  return value;
}

// Applies the filter or test that is named at `place` to `value`, with the arguments after it.
template <typename Apply>
auto pass_on(Apply apply, const Value& value, const Arguments& outer, size_t place) {
  Arguments inner{{value}, outer.by_name};
  inner.by_place.insert(inner.by_place.end(), outer.by_place.begin() + place + 1,
                        outer.by_place.end());
  Rendering::count_steps(inner.by_place.size() + inner.by_name.size());
  return apply(outer.by_place[place].text().utf8(), inner);
}

// As in Jinja, `map` and `select` take any false value, such as none, for an empty list.
Values items_if_true(const Value& value) { return value.is_true() ? iterate(value) : Values(); }

Value map(const Arguments& arguments) {
  Values items = items_if_true(arguments.get(0));
  const Value otherwise = arguments.get(SIZE_MAX, "default");
  for (Value& value : items) {
    if (arguments.by_place.size() > 1) {
      if (equal(arguments.get(1), Text("map"))) fail_unsupported("a map within a map");
      value = pass_on(apply_filter, value, arguments, 1);
    } else {
      value = follow(value, arguments.get(SIZE_MAX, "attribute"));
      if (value.is(Type::kUndefined) && otherwise.is_given()) value = otherwise;
    }
  }
  return {Type::kGenerator, std::move(items)};
}

Value select(const Arguments& arguments, bool wanted, bool by_attribute) {
  const size_t test = by_attribute ? 2 : 1;
  Values kept;
  for (const Value& value : items_if_true(arguments.get(0))) {
    const Value tested = by_attribute ? follow(value, arguments.get(1)) : value;
    const bool passes = test < arguments.by_place.size()
                            ? pass_on(passes_test, tested, arguments, test)
                            : tested.is_true();
    if (passes == wanted) kept.push_back(value);
  }
  return {Type::kGenerator, std::move(kept)};
}

// What `sort`, `unique`, `min` and `max` compare.
struct SortKey {
  SortKey(const Value& case_sensitive, Value path) : folds(!case_sensitive.is_true()), path(path) {}
  // Their arguments `case_sensitive` and `attribute` stand side by side, from `place`.
  SortKey(const Arguments& arguments, size_t place)
      : SortKey(arguments.get(place, "case_sensitive"), arguments.get(place + 1, "attribute")) {}

  Value of(const Value& value) const {
    const Value key = follow(value, path);
    return folds && key.is(Type::kText) ? method("lower", {key}) : key;
  }

  bool folds;
  Value path;
};

Value sorted(const Value& list, const SortKey& key, bool reverse) {
  Values items = iterate(list);
  std::stable_sort(items.begin(), items.end(), [&](const Value& a, const Value& b) {
    return less(key.of(reverse ? b : a), key.of(reverse ? a : b));
  });
  return {Type::kList, std::move(items)};
}

Value unique(const Value& list, const SortKey& key) {
  Values seen, kept;
  for (const Value& value : iterate(list)) {
    if (find_key(seen, key.of(value))) continue;
    set_key(seen, key.of(value), {});
    kept.push_back(value);
  }
  return {Type::kGenerator, std::move(kept)};
}

Value to_number(const Value& value, bool whole, const Value& otherwise) {
  if (whole && value.is_whole()) return Value::of_int(value.integer);
  double number = NAN;
  if (value.is(Type::kText)) {
    std::istringstream stream(method("strip", {value}).text().utf8());
    stream.imbue(std::locale::classic());
    if (!(stream >> number) || !stream.eof()) number = NAN;
  } else if (value.is_number() || value.is(Type::kUndefined)) {
    number = value.number();
  }
  if (std::isnan(number) && otherwise.is_given()) return otherwise;
  if (std::isnan(number)) number = 0;
  if (whole && std::fabs(number) > 0x1p53) fail_unsupported("'int' on so large a number");
  return whole ? Value::of_int(static_cast<int64_t>(number)) : Value::of_float(number);
}

Value indent(const Arguments& arguments) {
  Value margin = arguments.get(1, "width");
  if (!margin.is(Type::kText))
    margin = operate("*", Text(" "), margin.is_given() ? margin : Value::of_int(4));
  const bool first = arguments.get(2, "first").is_true(),
             blank = arguments.get(3, "blank").is_true();
  const Values lines = iterate(method("splitlines", {operate("+", arguments.get(0), Text("\n"))}));
  Text out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out.add('\n');
    if (i == 0 ? first : blank || lines[i].is_true()) out.add(margin.text());
    out.add(lines[i].text());
  }
  return out;
}

}  // namespace

Value apply_filter(const std::string& name, const Arguments& arguments) {
  const Value value = arguments.get(0);
  if (name == "default" || name == "d") {
    const bool missing =
        arguments.get(2, "boolean").is_true() ? !value.is_true() : value.is(Type::kUndefined);
    if (!missing) return value;
    const Value otherwise = arguments.get(1, "default_value");
    return otherwise.is(Type::kUndefined) ? Text() : otherwise;
  }
  if (name == "length" || name == "count") return Value::of_int(length(value));
  if (name == "tojson") return to_json(arguments);
  if (name == "int" || name == "float")
    return to_number(value, name == "int", arguments.get(1, "default"));
  if (name == "abs") return operate("*", value, Value::of_int(value.number() < 0 ? -1 : 1));

  if (name == "string" || name == "safe") return str(value);
  if (name == "trim") return method("strip", {str(value), arguments.get(1, "chars")});
  if (name == "upper" || name == "lower" || name == "title" || name == "capitalize") {
    return method(name.c_str(), {str(value)});
  }
  if (name == "replace") {
    return method("replace", {str(value), str(arguments.get(1, "old")),
                              str(arguments.get(2, "new")), arguments.get(3, "count")});
  }
  if (name == "indent") return indent(arguments);
  if (name == "format") {
    return percent_format(str(value).text(),
                          {arguments.by_place.begin() + 1, arguments.by_place.end()});
  }

  if (name == "list") return {Type::kList, iterate(value)};
  if (name == "first" || name == "last") {
    return item({Type::kList, iterate(value)}, Value::of_int(name == "first" ? 0 : -1));
  }
  if (name == "reverse") {
    Values items = iterate(value);
    std::reverse(items.begin(), items.end());
    const Value all(Type::kGenerator, std::move(items));
    return value.is(Type::kText) ? method("join", {Text(), all}) : all;
  }
  if (name == "join") {
    Values parts = iterate(value);
    for (Value& part : parts) part = str(follow(part, arguments.get(2, "attribute")));
    return method("join", {str(arguments.get(1, "d")), {Type::kList, std::move(parts)}});
  }
  if (name == "sum") {
    Value total = arguments.get(2, "start");
    if (!total.is_given()) total = Value::of_int(0);
    for (const Value& part : iterate(value))
      total = operate("+", total, follow(part, arguments.get(1, "attribute")));
    return total;
  }
  if (name == "items") {
    return {Type::kGenerator,
            value.is(Type::kUndefined) ? Values() : iterate(method("items", {value}))};
  }
  if (name == "map") return map(arguments);
  if (name == "select" || name == "reject") return select(arguments, name == "select", false);
  if (name == "selectattr" || name == "rejectattr")
    return select(arguments, name == "selectattr", true);
  if (name == "unique") return unique(value, {arguments, 1});
  if (name == "sort") return sorted(value, {arguments, 2}, arguments.get(1, "reverse").is_true());
  if (name == "min" || name == "max")
    return item(sorted(value, {arguments, 1}, name == "max"), Value::of_int(0));
  if (name == "dictsort") {
    const Value by = Value::of_int(equal(arguments.get(2, "by"), Text("value")));
    return sorted(method("items", {value}), {arguments.get(1, "case_sensitive"), by},
                  arguments.get(3, "reverse").is_true());
  }
  fail_unsupported("the filter '" + name + "'");
}

bool passes_test(const std::string& name, const Arguments& arguments) {
  static constexpr std::pair<std::string_view, Type> kTypes[] = {
      {"undefined", Type::kUndefined}, {"none", Type::kNone},   {"boolean", Type::kBool},
      {"integer", Type::kInt},         {"float", Type::kFloat}, {"string", Type::kText},
      {"mapping", Type::kDict}};
  static constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};
  const Value value = arguments.get(0), other = arguments.get(1);
  for (const auto& [word, type] : kTypes) {
    if (name == word) return value.is(type);
  }
  for (const auto& [word, symbol] : kComparisons) {
    if (name == word || name == symbol) return operate(symbol, value, other).is_true();
  }
  if (name == "defined") return !value.is(Type::kUndefined);
  if (name == "true" || name == "false")
    return value.is(Type::kBool) && value.is_true() == (name == "true");
  if (name == "sameas" && other.type <= Type::kBool)
    return value.type == other.type && equal(value, other);
  if (name == "number") return value.is_number();
  if (name == "sequence" || name == "iterable") {
    return value.is(Type::kUndefined) || value.is(Type::kText) || value.is_sequence() ||
           value.is(Type::kDict) || (name == "iterable" && value.is(Type::kGenerator));
  }
  if (name == "odd" || name == "even")
    return operate("%", value, Value::of_int(2)).is_true() == (name == "odd");
  if (name == "divisibleby") return !operate("%", value, other).is_true();
  fail_unsupported("the test '" + name + "'");
}

}  // namespace qnn_llama::jinja

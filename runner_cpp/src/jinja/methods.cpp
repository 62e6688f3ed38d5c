// The methods of Python's str and dict.
#include <algorithm>

#include "jinja/builtins.h"
#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

constexpr size_t kNowhere = Text::kNowhere;

// A limit on splits or replacements. A negative one is none, as is its cast.
size_t limit_of(const Value& given) { return given.is_given() ? given.whole() : -1; }

Value strip(const Text& text, const Value& set, bool left, bool right) {
  const auto strips = [&](size_t at) {
    Rendering::count_characters(1);
    return set.is_given() ? set.text().find(text.part(at, at + 1)) != kNowhere
                          : text[at].is_space();
  };
  size_t begin = 0, end = text.size();
  while (left && begin < end && strips(begin)) ++begin;
  while (right && begin < end && strips(end - 1)) --end;
  return text.part(begin, end);
}

Values split_at_spaces(const Text& text, size_t limit) {
  Rendering::count_characters(text.size());
  Values parts;
  for (size_t at = 0, end; at < text.size(); at = end + 1) {
    end = at;
    if (text[at].is_space()) continue;
    while (end < text.size() && (parts.size() == limit || !text[end].is_space())) ++end;
    parts.push_back(text.part(at, end));
  }
  return parts;
}

Values split(const Text& text, const Value& separator, size_t limit) {
  if (!separator.is_given()) return split_at_spaces(text, limit);
  const Text& mark = separator.text();
  if (mark.size() == 0) fail("it splits at an empty string");
  Values parts;
  for (size_t at = 0;;) {
    const size_t end = parts.size() < limit ? text.find(mark, at) : kNowhere;
    parts.push_back(text.part(at, end));
    if (end == kNowhere) return parts;
    at = end + mark.size();
  }
}

Value reversed(const Value& value) {
  return slice(value, Value(Type::kNone), Value(Type::kNone), Value::of_int(-1));
}

Values split_from_right(const Value& text, const Value& separator, size_t limit) {
  Values parts =
      split(reversed(text).text(), separator.is_given() ? reversed(separator) : separator, limit);
  std::reverse(parts.begin(), parts.end());
  std::transform(parts.begin(), parts.end(), parts.begin(), reversed);
  return parts;
}

Values split_lines(const Text& text, bool keep_ends) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  Values lines;
  for (size_t at = 0, next; at < text.size(); at = next) {
    size_t end = at;
    while (end < text.size() && kBreaks.find(text[end].code) == kBreaks.npos) ++end;
    next = end + 1 + text.has_at(end, Text("\r\n"));
    lines.push_back(text.part(at, keep_ends ? next : end));
  }
  return lines;
}

Value join(const Text& separator, const Values& parts) {
  Text out;
  for (const Value& part : parts) {
    if (&part != parts.data()) out.add(separator);
    out.add(part.text());
  }
  return out;
}

// Only the letters of ASCII change.
Value with_case(const Text& text, const std::string& name) {
  const bool all = name == "upper", words = name == "title";
  bool upper = name != "lower";
  Text out;
  for (const Char c : text) {
    const bool is_letter = (c.code | 0x20) >= 'a' && (c.code | 0x20) <= 'z';
    out.add(is_letter ? Char(upper ? c.code & ~0x20 : c.code | 0x20, c.source) : c);
    upper = all || (words && !is_letter);
  }
  return out;
}

Value method_of_dict(const std::string& name, const Arguments& arguments) {
  const Values& pairs = arguments.by_place[0].pairs();
  if (name == "get") {
    if (const Value* found = find_key(pairs, arguments.get(1))) return *found;
    return arguments.by_place.size() > 2 ? arguments.get(2) : Value(Type::kNone);
  }
  if (name != "items" && name != "keys" && name != "values") {
    fail_unsupported("the dict method '" + name + "'");
  }
  Values items;
  for (size_t i = 0; i < pairs.size(); i += 2) {
    items.push_back(name == "items" ? Value(Type::kTuple, {pairs[i], pairs[i + 1]})
                                    : pairs[i + (name == "values")]);
  }
  return {Type::kList, std::move(items)};
}

}  // namespace

Value Arguments::get(size_t place, const char* name) const {
  if (place < by_place.size()) return by_place[place];
  const Value* found = name && !by_name.empty() ? find_key(by_name, Text(name)) : nullptr;
  return found ? *found : Value();
}

Value call_method(const std::string& name, const Arguments& arguments) {
  const Value self = arguments.get(0), first = arguments.get(1, "sep");
  if (self.is(Type::kDict)) return method_of_dict(name, arguments);
  if (self.is_given() && !self.is(Type::kText)) fail_unsupported("the method '" + name + "'");
  const Text& text = self.text();

  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    return strip(text, first, name != "rstrip", name != "lstrip");
  }
  if (name == "split" || name == "rsplit") {
    const size_t limit = limit_of(arguments.get(2, "maxsplit"));
    return {Type::kList,
            name == "split" ? split(text, first, limit) : split_from_right(self, first, limit)};
  }
  if (name == "splitlines") {
    return {Type::kList, split_lines(text, arguments.get(1, "keepends").is_true())};
  }
  if (name == "replace") {
    if (first.text().size() == 0) fail_unsupported("a replacement of the empty string");
    return join(arguments.get(2).text(), split(text, first, limit_of(arguments.get(3))));
  }
  if (name == "join") return join(text, iterate(first));
  if (name == "format") return brace_format(arguments);
  if (name == "upper" || name == "lower" || name == "title" || name == "capitalize") {
    return with_case(text, name);
  }
  if (name == "isspace")
    return Value::of_bool(self.is_true() && !strip(text, {}, true, false).is_true());

  if (arguments.by_place.size() > 2)
    fail_unsupported("the string method '" + name + "' with a range");
  if (name == "startswith" || name == "endswith") {
    const Values marks = first.is(Type::kTuple) ? iterate(first) : Values{first};
    return Value::of_bool(std::any_of(marks.begin(), marks.end(), [&](const Value& mark) {
      return text.has_at(name == "endswith" ? text.size() - mark.text().size() : 0, mark.text());
    }));
  }
  if (name == "removeprefix") {
    return text.has_at(0, first.text()) ? text.part(first.text().size()) : self;
  }
  if (name == "removesuffix") {
    const size_t end = text.size() - first.text().size();
    return text.has_at(end, first.text()) ? text.part(0, end) : self;
  }
  if (name == "find") return Value::of_int(text.find(first.text()));  // kNowhere becomes -1
  if (name == "rfind") return Value::of_int(text.rfind(first.text(), text.size()));
  if (name == "count") return Value::of_int(split(text, first, SIZE_MAX).size() - 1);
  if (name == "partition" || name == "rpartition") {
    const Values parts =
        name == "partition" ? split(text, first, 1) : split_from_right(self, first, 1);
    if (parts.size() == 2) {
      return {Type::kTuple,
              {parts[0], text.part(length(parts[0]), text.size() - length(parts[1])), parts[1]}};
    }
    const Value empty = Text();
    return {Type::kTuple,
            name == "partition" ? Values{self, empty, empty} : Values{empty, empty, self}};
  }
  fail_unsupported("the string method '" + name + "'");
}

}  // namespace qnn_llama::jinja

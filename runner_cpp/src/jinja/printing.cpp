// Values as text, as Python writes them.
#include <charconv>
#include <cmath>
#include <cstdio>

#include "jinja/builtins.h"
#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

std::string float_text(double value) {
  const bool fixed = value == 0 || (std::fabs(value) >= 1e-4 && std::fabs(value) < 1e16);
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), value, format).ptr);
  return fixed && text.find('.') == text.npos ? text + ".0" : text;
}

// Python's repr, or with `json` its json.dumps.
struct Printer {
  void print(const Value& value, int level = 0) {
    Rendering::count_steps(1);
    if (value.is(Type::kText)) return print_text(value.text());
    if (value.is(Type::kUndefined) && !json) return out.add("Undefined");
    if (value.is(Type::kNone)) return out.add(json ? "null" : "None");
    if (value.is(Type::kBool) && json) return out.add(value.integer ? "true" : "false");
    if (value.is(Type::kBool)) return out.add(value.integer ? "True" : "False");
    if (value.is(Type::kInt)) return out.add(std::to_string(value.integer));
    if (value.is(Type::kFloat)) {
      return value.chars ? out.add(*value.chars) : out.add(float_text(value.real));
    }
    const bool is_dict = value.is(Type::kDict), is_tuple = value.is(Type::kTuple) && !json;
    if (!is_dict && !value.is_sequence()) value.fail_as("printable");

    const Values& items = *value.items;
    out.add(is_dict ? '{' : is_tuple ? '(' : '[');
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out.add(comma.text());
      start_line(level + 1);
      if (is_dict) {
        const Value& key = items[i++];
        print(json && !key.is(Type::kText) ? to_json({{key}, {}}) : key);
        out.add(colon.text());
      }
      print(items[i], level + 1);
    }
    if (!items.empty()) start_line(level);
    out.add(is_dict ? "}" : !is_tuple ? "]" : items.size() == 1 ? ",)" : ")");
  }

  void start_line(int level) {
    if (!indent.is_given()) return;
    out.add('\n');
    while (level-- > 0) out.add(indent.text());
  }

  void print_text(const Text& text) {
    const auto has = [&](const char* mark) { return text.find(Text(mark)) != Text::kNowhere; };
    const char quote = json || (has("'") && !has("\"")) ? '"' : '\'';
    const std::u32string_view short_escapes = json ? U"\n\r\t\b\f" : U"\n\r\t";
    out.add(quote);
    for (const Char c : text) {
      const uint32_t code = c.code;
      char escape[16] = {'\\'};
      if (code == uint32_t(quote) || code == '\\') {
        escape[1] = static_cast<char>(code);
      } else if (const size_t i = short_escapes.find(code); i != short_escapes.npos) {
        escape[1] = "nrtbf"[i];
      } else if (json ? code >= ' ' && (code < 0x7F || !ascii) : Rendering::is_printable(code)) {
        out.add(c);
        continue;
      } else if (code <= 0xFFFF) {
        std::snprintf(escape, sizeof escape, json || code > 0xFF ? "\\u%04x" : "\\x%02x", code);
      } else if (json) {  // a pair of surrogates
        std::snprintf(escape, sizeof escape, "\\u%04x\\u%04x", (0xD7C0 + (code >> 10)) & 0xFFFF,
                      0xDC00 + (code & 0x3FF));
      } else {
        std::snprintf(escape, sizeof escape, "\\U%08x", code);
      }
      out.add(escape, c.source);
    }
    out.add(quote);
  }

  bool json = false, ascii = false;
  Value comma = Text(", "), colon = Text(": "), indent;
  Text out;
};

Value with_sorted_keys(const Value& value) {
  if (!value.is(Type::kDict) && !value.is_sequence()) return value;
  Values items;
  if (value.is_sequence()) {
    for (const Value& item : *value.items) items.push_back(with_sorted_keys(item));
  } else {
    for (const Value& pair :
         iterate(apply_filter("dictsort", {{value, Value::of_bool(true)}, {}}))) {
      items.insert(items.end(), {(*pair.items)[0], with_sorted_keys((*pair.items)[1])});
    }
  }
  return {value.type, std::move(items)};
}

}  // namespace

Value str(const Value& value) {
  if (value.is(Type::kText)) return value;
  if (value.is(Type::kUndefined)) return Text();
  Printer printer;
  printer.print(value);
  return std::move(printer.out);
}

Value to_json(const Arguments& arguments) {
  Printer printer;
  printer.json = true;
  printer.ascii = arguments.get(1, "ensure_ascii").is_true();
  if (const Value indent = arguments.get(2, "indent"); indent.is_given()) {
    printer.indent = indent.is_whole() ? operate("*", Text(" "), indent) : indent;
    printer.comma = Text(",");
  }
  if (const Value separators = arguments.get(3, "separators"); separators.is_given()) {
    printer.comma = item(separators, Value::of_int(0));
    printer.colon = item(separators, Value::of_int(1));
  }
  const Value value = arguments.get(0);
  printer.print(arguments.get(4, "sort_keys").is_true() ? with_sorted_keys(value) : value);
  return std::move(printer.out);
}

Value percent_format(const Text& format, const Values& values) {
  Text out;
  size_t used = 0;
  for (size_t at = 0; at < format.size(); ++at) {
    if (format[at].code != '%') {
      out.add(format[at]);
      continue;
    }
    const uint32_t kind = ++at < format.size() ? format[at].code : 0;
    if (kind == '%') {
      out.add(format[at]);
    } else if (used < values.size() &&
               (kind == 's' || (kind == 'd' && values[used].is(Type::kInt)))) {
      out.add(str(values[used++]).text());
    } else {
      fail_unsupported("the format '" + format.part(at - 1, at + 4).utf8() + "'");
    }
  }
  return out;
}

Value brace_format(const Arguments& arguments) {
  const Value self = arguments.get(0);
  const Text& format = self.text();
  Text out;
  size_t used = 0;
  for (size_t at = 0; at < format.size(); ++at) {
    const uint32_t code = format[at].code;
    const bool doubled = at + 1 < format.size() && format[at + 1].code == code;
    if (code != '{' || doubled) {
      out.add(format[at]);
      at += doubled && (code == '{' || code == '}');
      continue;
    }
    const size_t end = format.find(Text("}"), at);
    const std::string field = format.part(at + 1, end).utf8();
    const bool numbered = field.size() == 1 && field[0] >= '0' && field[0] <= '9';
    const size_t place = field.empty() ? ++used : numbered ? field[0] - '0' + 1 : SIZE_MAX;
    const Value value = arguments.get(place, field.c_str());
    if (end == Text::kNowhere || value.is(Type::kUndefined)) {
      fail_unsupported("the format '" + format.part(at, at + 12).utf8() + "'");
    }
    out.add(str(value).text());
    at = end;
  }
  return out;
}

}  // namespace qnn_llama::jinja

// Forms that common parsers refuse are left out: the year 0, leap seconds, and mail addresses with
// quotes, with brackets or without a dot in the domain.
#include "schema/strings/formats.h"

#include <map>

#include "base/error.h"

namespace qnn_llama::schema {
namespace {

using Text = std::string;

const char* const kHex = "[0-9A-Fa-f]";
const char* const kEscaped = "%[0-9A-Fa-f]{2}";

// RFC 3339
Text date() {
  const Text fourth = "(0[48]|[2468][048]|[13579][26])";  // the multiples of 4 from 04 to 96
  const Text leap_year = cat("(\\d\\d", fourth, "|", fourth, "00)");
  const Text day =
      "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  return cat("((?!0000)\\d{4}-", day, "|", leap_year, "-02-29)");
}

Text time_of_day() {
  const Text minute = "([01]\\d|2[0-3]):[0-5]\\d";
  return cat(minute, ":[0-5]\\d(\\.\\d+)?([Zz]|[+-]", minute, ")");
}

Text duration() {
  const Text time = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  return cat(R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()", time, ")?|", time, "|\\d+W)");
}

// RFC 1123
Text label() { return "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"; }

// RFC 5321
Text email() {
  const Text atom = "[\\w!#$%&'*+/=?^`{|}~-]+";
  return cat(atom, "(\\.", atom, ")*@", label(), "(\\.", label(), ")+");
}

Text ipv4() {
  const Text byte = "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)";
  return cat(byte, "(\\.", byte, "){3}");
}

// RFC 4291: eight groups, where :: stands for one or more, and an IPv4 address for the last two.
Text ipv6() {
  const Text group = cat(kHex, "{1,4}");
  const auto up_to = [&](int count) {
    return count == 0 ? "" : cat("(", group, "(:", group, "){0,", count - 1, "})?");
  };
  Text before_last_two = cat("(", group, ":){6}");
  for (int after = 0; after <= 5; ++after) {
    before_last_two += cat("|", up_to(5 - after), "::(", group, ":){", after, "}");
  }
  return cat("((", before_last_two, ")(", group, ":", group, "|", ipv4(), ")|", up_to(6),
             "::", group, "|", up_to(7), "::)");
}

const char* const kBeyondAscii =
    "\\xA0-\\uD7FF\\uF900-\\uFDCF\\uFDF0-\\uFFEF\\u{10000}-\\u{1FFFD}\\u{20000}-\\u{2FFFD}";

// RFC 3986, and with `letters` beyond ASCII, RFC 3987.
Text uri(bool may_be_relative, const Text& letters = "") {
  const auto plain_or = [&](const char* more) {
    return cat("([\\w.~!$&'()*+,;=", letters, more, "-]|", kEscaped, ")");
  };
  const Text host =
      cat("(\\[(", ipv6(), "|v", kHex, "+\\.[\\w.~!$&'()*+,;=:-]+)\\]|", plain_or(""), "*)");
  const Text path = plain_or(":@/") + "*";
  const Text from_host = cat("//(", plain_or(":"), "*@)?", host, "(:\\d*)?(/", path, ")?");
  const Text scheme = "[A-Za-z][A-Za-z0-9+.-]*:";
  Text start = cat(scheme, "(", from_host, "|(?!//)", path, ")");
  if (may_be_relative) start += cat("|", from_host, "|(?!//)", plain_or("@"), "*(/", path, ")?");
  return cat("(", start, ")(\\?", plain_or(":@/?"), "*)?(#", plain_or(":@/?"), "*)?");
}

// RFC 6570
Text uri_template() {
  const Text name = cat("(\\w|", kEscaped, ")+");
  const Text variable = cat(name, "(\\.", name, ")*(:[1-9]\\d{0,3}|\\*)?");
  return cat("([\\w!#$&(-/:;=?@\\[\\]~", kBeyondAscii, "]|", kEscaped, "|\\{[+#./;?&]?", variable,
             "(,", variable, ")*\\})*");
}

std::map<std::string_view, Format> all_formats() {
  const Text pointer = "(/([^~/]|~[01])*)*", base64 = "[A-Za-z0-9+/]";
  std::map<std::string_view, Format> formats = {
      {"date", {date()}},
      {"time", {time_of_day()}},
      {"date-time", {date() + "[Tt]" + time_of_day()}},
      {"duration", {duration()}},
      {"email", {email(), 254}},
      {"hostname", {cat(label(), "(\\.", label(), ")*"), 253}},
      {"ipv4", {ipv4()}},
      {"ipv6", {ipv6()}},
      {"uuid", {cat(kHex, "{8}(-", kHex, "{4}){3}-", kHex, "{12}")}},
      {"uri", {uri(false)}},
      {"uri-reference", {uri(true)}},
      {"iri", {uri(false, kBeyondAscii)}},
      {"iri-reference", {uri(true, kBeyondAscii)}},
      {"uri-template", {uri_template()}},
      {"json-pointer", {pointer}},
      // Python's jsonschema rejects a 0 anywhere before the last digit. No document is that deep.
      {"relative-json-pointer", {cat("(0|[1-9]+0?)(#|", pointer, ")")}},
      {"byte", {cat("(", base64, "{4})*(", base64, "{2}==|", base64, "{3}=)?")}},
  };
  // pydantic's own names.
  formats["base64"] = formats["byte"];
  formats["ipvanyaddress"] = {cat("(", ipv4(), "|", ipv6(), ")")};
  for (const char* name : {"uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8"}) {
    formats[name] = {
        cat(kHex, "{8}-", kHex, "{4}-", name[4], kHex, "{3}-[89ABab]", kHex, "{3}-", kHex, "{12}")};
  }
  for (auto& [name, format] : formats) format.pattern = "^" + format.pattern + "$";
  for (const char* name : {"idn-email", "idn-hostname", "regex"}) formats[name] = {};
  return formats;
}

}  // namespace

const Format* find_format(std::string_view name) {
  static const auto formats = all_formats();
  const auto found = formats.find(name);
  return found == formats.end() ? nullptr : &found->second;
}

}  // namespace qnn_llama::schema

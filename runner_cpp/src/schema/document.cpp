#include "schema/document.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "schema/schema.h"

namespace qnn_llama::schema {
namespace {

constexpr std::string_view kEnforced[] = {"type",       "enum",        "const",
                                          "anyOf",      "allOf",       "$ref",
                                          "properties", "required",    "additionalProperties",
                                          "items",      "prefixItems", "minItems",
                                          "maxItems",   "minLength",   "maxLength"};
constexpr std::string_view kIgnored[] = {"$defs",      "definitions", "$schema",  "$comment",
                                         "title",      "description", "default",  "examples",
                                         "deprecated", "readOnly",    "writeOnly"};

constexpr std::pair<std::string_view, uint32_t> kTypeNames[] = {
    {"null", kNulls},       {"boolean", kTrue | kFalse},
    {"integer", kIntegers}, {"number", kIntegers | kFractions},
    {"string", kStrings},   {"array", kArrays},
    {"object", kObjects}};

template <typename List>
bool has(const List& list, std::string_view keyword) {
  return std::find(std::begin(list), std::end(list), keyword) != std::end(list);
}

// The way from `from` down to `part`, such as "/properties/id".
std::optional<std::string> path(const Json& from, const Json& part) {
  if (&from == &part) return "";
  if (!from.is_array() && !from.is_object()) return std::nullopt;
  const std::vector<Json>& children = from.is_array() ? from.array() : from.members();
  for (size_t i = 0; i < children.size(); ++i) {
    if (const auto rest = path(children[i], part)) {
      return cat("/", from.is_array() ? cat(i) : children[i].key(), *rest);
    }
  }
  return std::nullopt;
}

// Whether all of `text` is a number.
bool read_number(std::string_view text, int base, size_t& number) {
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number, base);
  return result.ec == std::errc() && result.ptr == end;
}

// Takes one step of a JSON Pointer in a URI (RFC 6901). Null if there is no such child.
const Json* child(const Json& parent, std::string_view step) {
  std::string key;
  size_t number = 0;
  for (size_t i = 0; i < step.size(); ++i) {
    const std::string_view next = step.substr(i, 3);
    if (next.size() == 3 && next[0] == '%' && read_number(next.substr(1), 16, number)) {
      key += char(number), i += 2;
    } else if (next.substr(0, 2) == "~0" || next.substr(0, 2) == "~1") {
      key += step[++i] == '0' ? '~' : '/';
    } else {
      key += step[i];
    }
  }
  if (parent.is_object()) return parent.member(key);
  const bool listed =
      parent.is_array() && read_number(key, 10, number) && number < parent.array().size();
  return listed ? &parent.array()[number] : nullptr;
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_bool()) return value.boolean() ? kTrue : kFalse;
  if (value.is_number())
    return value.number() == std::floor(value.number()) ? kIntegers : kFractions;
  if (value.is_string()) return kStrings;
  return value.is_array() ? kArrays : value.is_object() ? kObjects : kNulls;
}

void Document::check(const Json& schema) const {
  if (!schema.is_object()) refuse(schema, "is not a schema", "write an object, true or false");
  for (const Json& keyword : schema.members()) {
    const std::string& key = keyword.key();
    // Below the root, $id would change where references lead.
    if (has(kEnforced, key) || has(kIgnored, key) || (key == "$id" && &schema == &root_)) continue;
    std::string fix =
        "remove it, or say it in a description. The keywords that can be enforced are";
    for (const std::string_view known : kEnforced)
      fix += cat(known == kEnforced[0] ? " " : ", ", known);
    refuse(schema, cat("has the unsupported keyword '", key, "'"), fix);
  }
}

const Json& Document::target(const Json& reference) {
  const std::string_view pointer = reference.string();
  const Json*& found = targets_[reference.string()];
  if (found) return *found;
  if (pointer == "#" || pointer.substr(0, 2) == "#/") found = &root_;
  for (size_t slash = 1; found && slash < pointer.size();) {
    const size_t end = std::min(pointer.find('/', slash + 1), pointer.size());
    found = child(*found, pointer.substr(slash + 1, end - slash - 1));
    slash = end;
  }
  if (found) return *found;
  refuse(reference, cat("is '", pointer, "', which is not in the schema"),
         "refer to a part of the same schema, as in #/$defs/name");
}

uint32_t Document::types(const Json& type) const {
  uint32_t types = 0;
  for (const Json& name : type.is_array() ? type.array() : std::vector<Json>{type}) {
    const auto named = [&](const auto& entry) { return entry.first == name.string(); };
    const auto found = std::find_if(std::begin(kTypeNames), std::end(kTypeNames), named);
    if (found == std::end(kTypeNames)) {
      refuse(type, cat("has the unknown type ", name.text()),
             "use null, boolean, integer, number, string, array or object");
    }
    types |= found->second;
  }
  return types;
}

uint32_t Document::length(const Json& bound) const {
  if (type_of(bound) != kIntegers || bound.number() < 0) {
    refuse(bound, cat("is ", bound.text()), "give a whole number of 0 or more");
  }
  return static_cast<uint32_t>(std::min<double>(bound.number(), kUnbounded));
}

void Document::refuse(const Json& part, const std::string& what, const std::string& fix) const {
  throw Error(Code::kInvalidArgument, cat("#", path(root_, part).value_or(""), " ", what), fix);
}

}  // namespace qnn_llama::schema

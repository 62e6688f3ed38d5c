#include "schema/compile/scalar_keywords.h"

#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/error.h"
#include "schema/numbers.h"
#include "schema/strings/formats.h"

namespace qnn_llama::schema {
namespace {

// Tools that are written by hand also use Python's names, and Gemini's are in capitals.
uint32_t named_types(const Json& name) {
  static const std::map<std::string_view, uint32_t> kNames = {
      {"null", kNulls},       {"boolean", kTrue | kFalse}, {"bool", kTrue | kFalse},
      {"integer", kIntegers}, {"int", kIntegers},          {"number", kNumbers},
      {"float", kNumbers},    {"double", kNumbers},        {"string", kStrings},
      {"str", kStrings},      {"array", kArrays},          {"list", kArrays},
      {"tuple", kArrays},     {"object", kObjects},        {"dict", kObjects},
      {"any", kAllTypes}};
  const std::string lower = name.is_null() ? "null" : lower_case(name.string());
  if (const auto found = kNames.find(lower); found != kNames.end()) return found->second;
  throw Error(Code::kInvalidArgument, cat(name.text(), " is no type of JSON"));
}

void read_type(const Json& keyword, Clause& clause) {
  uint32_t types = 0;
  for (const Json& name : keyword.is_array() ? keyword.array() : std::vector<Json>{keyword}) {
    types |= named_types(name);
  }
  clause.types &= types;
}

void read_count(const Json& keyword, Count& count) {
  if (type_of(keyword) != kIntegers || keyword.number() < 0) {
    throw Error(Code::kInvalidArgument, "it is not a whole number of 0 or more");
  }
  const auto limit = static_cast<uint32_t>(std::min<double>(keyword.number(), kUnbounded));
  const bool is_min = keyword.key().rfind("min", 0) == 0;
  count.narrow(is_min ? Count{limit, kUnbounded, &keyword} : Count{0, limit});
}

void read_bound(const Json& keyword, bool upper, bool exclusive, Clause& clause) {
  if (!keyword.is_number()) throw Error(Code::kInvalidArgument, "it is not a number");
  clause.bounds.push_back({&keyword, upper, exclusive});
}

// The integers among the multiples of a fraction are those of its numerator.
void read_multiple(const Json& keyword, Clause& clause) {
  const double factor = keyword.number();
  for (uint64_t scale = 1; scale <= Numbers::kMaxStep; scale *= 10) {
    const double scaled = std::round(factor * scale);
    if (scaled < 1 || scaled > Numbers::kMaxStep || scaled / scale != factor) continue;
    clause.step = uint64_t(scaled) / std::gcd(uint64_t(scaled), scale);
    clause.step_keyword = &keyword;
    if (scale == 1) {
      clause.types &= ~kFractions;
    } else {
      clause.gaps.push_back({&keyword, "the step is a fraction", kFractions});
    }
    return;
  }
  throw Error(Code::kInvalidArgument, "it is not a number above 0 of at most 15 digits");
}

// OpenAPI's formats of integers, as their least and greatest values.
const Json* integer_range(std::string_view format) {
  static const Json ranges = Json::parse(R"({
      "int8": [-128, 127], "int16": [-32768, 32767], "int32": [-2147483648, 2147483647],
      "int64": [-9223372036854775808, 9223372036854775807],
      "uint8": [0, 255], "uint16": [0, 65535], "uint32": [0, 4294967295],
      "uint64": [0, 18446744073709551615]})");
  return ranges.member(format);
}

void read_format(const Json& keyword, Clause& clause) {
  if (const Json* range = integer_range(keyword.string())) {
    read_bound(range->array()[0], /*upper=*/false, /*exclusive=*/false, clause);
    read_bound(range->array()[1], /*upper=*/true, /*exclusive=*/false, clause);
  }
  const Format* format = find_format(keyword.string());
  if (!format) return;
  if (format->pattern.empty()) {
    clause.gaps.push_back(
        {&keyword, cat("the format ", keyword.text(), " is not supported"), kStrings});
  } else {
    clause.matches.push_back({{format->pattern}, &keyword});
    clause.length.narrow({0, format->max_length});
  }
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_bool()) return value.boolean() ? kTrue : kFalse;
  if (value.is_number())
    return value.number() == std::floor(value.number()) ? kIntegers : kFractions;
  if (value.is_string()) return kStrings;
  return value.is_array() ? kArrays : value.is_object() ? kObjects : kNulls;
}

void read_scalar_keyword(const Json& schema, const Json& keyword, Clause& clause) {
  const std::string& key = keyword.key();
  if (key == "type") {
    read_type(keyword, clause);
  } else if (key == "minimum" || key == "maximum") {
    const bool upper = key == "maximum";
    const Json* draft4 = schema.member(upper ? "exclusiveMaximum" : "exclusiveMinimum");
    read_bound(keyword, upper, is_true(draft4), clause);
  } else if ((key == "exclusiveMinimum" || key == "exclusiveMaximum") && !keyword.is_bool()) {
    read_bound(keyword, key == "exclusiveMaximum", /*exclusive=*/true, clause);
  } else if (key == "multipleOf" || (key == "divisibleBy" && !schema.find("multipleOf"))) {
    read_multiple(keyword, clause);
  } else if (key == "minLength" || key == "maxLength") {
    read_count(keyword, clause.length);
  } else if (key == "minItems" || key == "maxItems") {
    read_count(keyword, clause.item_count);
  } else if (key == "minProperties" || key == "maxProperties") {
    read_count(keyword, clause.key_count);
  } else if (key == "pattern") {
    clause.matches.push_back({{keyword.string()}, &keyword});
  } else if (key == "format") {
    read_format(keyword, clause);
  } else if (key == "uniqueItems" && keyword.boolean()) {
    clause.unique_items = &keyword;
  } else if (key == "required" && !keyword.is_bool()) {  // the parent reads draft 3's `true`
    for (const Json& name : keyword.array()) clause.required.push_back(name.string());
  } else if (key == "discriminator") {
    const Json* name = keyword.is_object() ? keyword.find("propertyName") : &keyword;
    if (name && name->is_string()) clause.discriminator = name->string();
  }
}

}  // namespace qnn_llama::schema

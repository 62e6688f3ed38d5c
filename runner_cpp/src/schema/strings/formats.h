// The formats of strings that JSON Schema and OpenAPI define, as patterns.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "schema/strings/regex.h"

namespace qnn_llama::schema {

struct Format {
  std::string pattern;  // empty if no pattern can describe the format
  uint32_t max_length = kUnbounded;
};

// Null for a name that no standard defines.
const Format* find_format(std::string_view name);

}  // namespace qnn_llama::schema

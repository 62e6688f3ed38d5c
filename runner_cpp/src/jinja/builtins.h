// What a template can call: Python's methods, and Jinja's filters and tests. README.md
// lists them. All of them keep each character's source.
#pragma once

#include <string>

#include "jinja/value.h"

namespace qnn_llama::jinja {

// The first argument of a method, a filter or a test is the value that it is applied to.
struct Arguments {
  // Undefined if it is given neither at that place nor by that name.
  Value get(size_t place, const char* name = nullptr) const;

  Values by_place;
  Values by_name;  // names and values in turn
};

// methods.cpp
Value call_method(const std::string& name, const Arguments& arguments);

// filters.cpp
Value apply_filter(const std::string& name, const Arguments& arguments);
bool passes_test(const std::string& name, const Arguments& arguments);

// printing.cpp
Value str(const Value& value);
Value to_json(const Arguments& arguments);  // transformers' `tojson`, which is json.dumps
Value percent_format(const Text& format, const Values& values);
Value brace_format(const Arguments& arguments);

}  // namespace qnn_llama::jinja

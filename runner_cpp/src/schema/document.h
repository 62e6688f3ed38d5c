// The text of one JSON Schema: which keywords it may have, and where its references lead.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/json.h"

namespace qnn_llama::schema {

// Sets of JSON values. A whole number is an integer however it is written.
enum Types : uint32_t {
  kNulls = 1,
  kTrue = 2,
  kFalse = 4,
  kIntegers = 8,
  kFractions = 16,
  kStrings = 32,
  kArrays = 64,
  kObjects = 128,
  kAllTypes = 255,
};

Types type_of(const Json& value);

// Each method throws an Error that says where the fault is.
class Document {
 public:
  explicit Document(const Json& root) : root_(root) {}

  // Refuses anything but an object whose keywords are enforced, or are annotations.
  void check(const Json& schema) const;
  // These read the value of a keyword.
  const Json& target(const Json& reference);
  uint32_t types(const Json& type) const;
  uint32_t length(const Json& bound) const;

  [[noreturn]] void refuse(const Json& part, const std::string& what, const std::string& fix) const;

 private:
  const Json& root_;
  std::map<std::string, const Json*> targets_;
};

}  // namespace qnn_llama::schema

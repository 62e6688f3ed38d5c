// The text of one JSON Schema: where its parts are, and where its references lead.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"

namespace qnn_llama::schema {

class Document {
 public:
  explicit Document(const Json& root) : root_(root) {}

  // Null if the `$ref` leads to no part of this document.
  const Json* target(const Json& reference);
  // Such as "#/properties/id".
  std::string place(const Json& part);

 private:
  void index(const Json& part);
  const Json* parent(const Json& part);
  const Json* inside(const Json& resource, std::string_view fragment) const;

  const Json& root_;
  // These are filled when they are first needed.
  std::unordered_map<const Json*, const Json*> parents_;
  std::map<std::string, const Json*, std::less<>> names_;  // ids, and anchors after a #
};

}  // namespace qnn_llama::schema

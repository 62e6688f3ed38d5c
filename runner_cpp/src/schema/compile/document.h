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
  struct Part {
    const Json* parent;
    const std::string* base;  // the URI of the nearest schema with an id, in names_
  };

  void index(const Json& part, const Json* parent, const std::string* base);
  const Part& about(const Json& part);
  const Json* find(const std::string& base, std::string_view reference) const;

  const Json& root_;
  // These are filled when they are first needed.
  std::unordered_map<const Json*, Part> parts_;
  std::map<std::string, const Json*> names_;  // the URIs of ids and anchors
};

}  // namespace qnn_llama::schema

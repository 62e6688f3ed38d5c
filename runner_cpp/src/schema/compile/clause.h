// The keywords of one schema object, in one form for all drafts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "schema/strings/automaton.h"

namespace qnn_llama::schema {

// Sets of JSON values. A whole number is an integer however it is written.
enum Types : uint32_t {
  kNulls = 1,
  kTrue = 2,
  kFalse = 4,
  kIntegers = 8,
  kFractions = 16,
  kNumbers = kIntegers | kFractions,
  kStrings = 32,
  kArrays = 64,
  kObjects = 128,
  kAllTypes = 255,
};

// A part of the schema that is not enforced for values of `types`.
struct Gap {
  const Json* part;
  std::string reason;
  uint32_t types = kAllTypes;
};

// Of characters, items or keys.
struct Count {
  uint32_t min = 0, max = kUnbounded;
  const Json* min_keyword = nullptr;

  void narrow(const Count& other) {
    if (other.min > min) min = other.min, min_keyword = other.min_keyword;
    max = std::min(max, other.max);
  }
};

struct Clause;
using Clauses = std::vector<const Clause*>;

// A value fits a clause if it meets all of its fields. Those for one type leave other types alone.
// A `keyword` is the part of the schema to name if something cannot be enforced.
struct Clause {
  struct Choice {
    enum Kind { kAnyOf, kOneOf, kCondition };  // the last for `if` and dependencies

    Clauses options;
    Kind kind = kAnyOf;
    const Json* keyword = nullptr;
  };
  struct Negation {
    const Clause* clause;
    const Json* keyword;
  };
  struct Bound {
    const Json* limit;
    bool upper, exclusive;
  };
  struct Match {
    Pattern pattern;
    const Json* keyword;
  };
  struct PatternProperty {
    const Json* source;  // its key is the pattern
    const Automaton* keys;
    const Clause* value;
  };

  void add_property(std::string_view key, const Clause* clause) {
    if (properties.emplace(key, clause).second) key_order.push_back(key);
  }

  const Json* source = nullptr;  // null for a clause that the compiler derives
  uint32_t types = kAllTypes;
  const Json* value = nullptr;  // the one string or number that fits
  Clauses all;
  std::vector<Choice> choices;
  std::vector<Negation> negations;
  std::vector<Gap> gaps;

  std::vector<Bound> bounds;
  uint64_t step = 1;  // of integers
  const Json* step_keyword = nullptr;

  Count length;
  std::vector<Match> matches;

  Count item_count;
  Clauses first_items;
  const Clause* other_items = nullptr;
  const Json* unique_items = nullptr;

  Count key_count;
  std::map<std::string_view, const Clause*> properties;
  std::vector<std::string_view> key_order, required;
  std::vector<PatternProperty> pattern_properties;
  const Clause* other_properties = nullptr;
  const Clause* key_names = nullptr;
  std::string_view discriminator;  // a property that is required wherever it is declared
  bool declares_keys = false;      // a tool then gets no others, unless a clause allows them
};

}  // namespace qnn_llama::schema

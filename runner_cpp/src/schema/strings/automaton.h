// Deterministic automata over code points, for the strings that match some patterns.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "schema/strings/regex.h"

namespace qnn_llama::schema {

class Terms;

struct Pattern {
  std::string source;
  bool negated = false;  // the string has no match
};

class Automaton {
 public:
  using State = uint16_t;
  using Range = Character::Range;
  static constexpr State kDead = 0, kStart = 1;
  static constexpr size_t kMaxStates = 20'000;

  // Adds its effort to `steps`. Throws an Error that says why, if a pattern cannot be read, or if
  // the steps pass `limit`.
  Automaton(const std::vector<Pattern>& patterns, size_t& steps, size_t limit);
  static const Automaton& any_text();

  State next(State state, char32_t character) const {
    const uint16_t column = character < 128 ? ascii_[character] : columns_[interval(character)];
    return table_[state * width_ + column];
  }
  State run(std::u32string_view text) const;
  bool accepts(State state) const { return shortest_[state] == 0; }
  // Whether the string can end within `room` more characters.
  bool can_end(State state, uint32_t room) const {
    return shortest_[state] <= room && shortest_[state] != kUnbounded;
  }

  // No state needs more room than this to end.
  uint32_t most_room_needed() const { return most_room_needed_; }

  // Cuts `range` into parts that each lead to one state, until `test(part, state)` holds for one.
  template <typename Test>
  bool any_step(State state, Range range, Test test) const {
    if (range.low > range.high) return false;
    for (size_t i = interval(range.low); starts_[i] <= range.high; ++i) {
      const Range part = {std::max(range.low, starts_[i]),
                          std::min(range.high, starts_[i + 1] - 1)};
      if (test(part, table_[state * width_ + columns_[i]])) return true;
    }
    return false;
  }

 private:
  size_t interval(int32_t character) const {
    return std::upper_bound(starts_.begin(), starts_.end(), character) - starts_.begin() - 1;
  }
  std::vector<char32_t> make_columns(Terms& terms);
  void measure();

  // The code points are cut into intervals. Those that no pattern tells apart share a column.
  std::vector<int32_t> starts_;  // and the end of the last
  std::vector<uint16_t> columns_;
  std::array<uint16_t, 128> ascii_;
  size_t width_ = 0;
  std::vector<State> table_;
  std::vector<uint32_t> shortest_;  // characters to the nearest end; kUnbounded if there is none
  uint32_t most_room_needed_ = 0;
};

// Makes each of a request's automata once, within one budget.
class Automata {
 public:
  // It lives as long as this object. Throws as its constructor does.
  const Automaton& of(const std::vector<Pattern>& patterns);

 private:
  struct Entry {
    std::shared_ptr<const Automaton> automaton;
    std::string failure;
  };

  std::map<std::string, Entry> entries_;
  size_t steps_ = 0;
};

}  // namespace qnn_llama::schema

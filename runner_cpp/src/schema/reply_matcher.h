// Follows a whole reply byte by byte: its thinking, its text, its markers and the JSON between
// them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "schema/json_matcher.h"
#include "schema/rules.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

class ReplyMatcher {
  enum Phase : uint8_t {
    kThinking,
    kOutside,   // of thinking and of JSON
    kLastJson,  // content, or a call without markers
    kCall,
  };
  // What may come next, as bits. The markers' bits are in the order of markers_.
  enum Next : uint8_t {
    kThinkOpen = 1,
    kCallOpen = 2,
    kCallClose = 4,
    kJson = 8,
    kText = 16,
    kEnd = 32
  };

 public:
  // As JsonMatcher's states, it is for a depth-first search.
  class State {
    friend class ReplyMatcher;

    Phase phase = kOutside;
    uint8_t next = 0, spaces = 0;
    uint32_t matched = 0;  // bytes of a marker that stands in its own place
    uint32_t found = 0;    // bytes of the marker that ends free text

   public:
    JsonMatcher::State json;  // counts only while in_json()

    bool in_json() const { return phase == kLastJson || phase == kCall; }
    // Whether any text may follow, unless it has one of triggers().
    bool is_free() const { return phase == kThinking || (phase == kOutside && next & kText); }
    // The white space that the templates write here, or 0.
    char usual_space() const;
  };

  // Throws as Constraint::start does, and spoils all states.
  State start(const ReplyRules& rules);
  // After false, the state is of no use.
  bool step(State& state, uint8_t byte);
  bool may_end(const State& state);
  // Call it on the state after each token of the reply. It spoils all others.
  void compact(State& state) { json_->compact(state.json); }

  // The bytes with which a free part of the reply can end.
  std::string triggers() const;
  bool is_in_marker(std::string_view text) const;
  const std::vector<std::string>& unenforced() const { return schema_.unenforced(); }

 private:
  void compile(const ReplyRules& rules, bool calls, bool content);
  bool step_outside(State& s, uint8_t byte);
  void enter(State& s, Next marker);
  void enter_json(State& s, Phase phase, Node root);
  static void enter_outside(State& s, uint8_t next);

  const std::string& call_open() const { return markers_[1]; }
  const std::string& think_close() const { return markers_[3]; }

  // These last until other schemas are needed.
  std::string source_;
  Schema schema_;
  std::optional<JsonMatcher> json_;
  Node call_ = kNothing, last_json_ = kNothing;

  std::array<std::string, 4> markers_;
  uint8_t after_thinking_ = 0, after_call_ = 0;
};

}  // namespace qnn_llama::schema

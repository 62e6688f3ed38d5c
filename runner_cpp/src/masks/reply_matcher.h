// Follows a whole reply byte by byte: its thinking, its text, its markers and the JSON between
// them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "masks/call_matcher.h"
#include "masks/rules.h"
#include "schema/json_matcher.h"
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
  class State : public CallMatcher::State {
    friend class ReplyMatcher;

    Phase phase = kOutside;
    uint8_t next = 0, spaces = 0;
    uint32_t matched = 0;                      // bytes of a marker that stands in its own place
    uint16_t found_close = 0, found_call = 0;  // bytes of the markers that end free text
    // Free text is also being read as a call: after a mark in the thinking, or as an answer that
    // lacks its marks. The masks hold it to that reading only once its arguments begin.
    bool tries_call = false, unmarked = false;

   public:
    // Whether the next byte goes to `json` as it is.
    bool in_json() const { return phase == kLastJson || (phase == kCall && reads_json()); }
    bool in_value() const { return in_json() || (phase == kCall && json.in_string()); }
    bool may_become_call() const { return tries_call; }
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

  // As CallMatcher's.
  bool enter_json_string(State& state) {
    return state.phase == kCall && call_matcher_->enter_json_string(state);
  }

  // The bytes with which a free part of the reply can end, unless it may_become_call().
  std::string triggers() const;
  bool is_in_marker(std::string_view text) const;
  const CallRules* calls() const { return calls_.marked == kNothing ? nullptr : &calls_; }
  const std::vector<std::string>& unenforced() const { return schema_.unenforced(); }

 private:
  void compile(const ReplyRules& rules, bool calls, bool content);
  bool step_call(State& s, uint8_t byte);
  bool try_call(State& s, uint8_t byte);
  void step_thinking(State& s, uint8_t byte);
  bool step_outside(State& s, uint8_t byte);
  void enter(State& s, Next marker);
  void enter_answer(State& s, uint8_t also_next);
  static void enter_outside(State& s, uint8_t next);

  const std::string& call_open() const { return markers_[1]; }
  const std::string& think_close() const { return markers_[3]; }

  // These last until other schemas are needed.
  std::string source_;
  Schema schema_;
  std::optional<JsonMatcher> json_;
  std::optional<CallMatcher> call_matcher_;
  CallRules calls_;
  Node last_json_ = kNothing;

  std::array<std::string, 4> markers_;
  uint8_t after_thinking_ = 0, after_call_ = 0;
};

}  // namespace qnn_llama::schema

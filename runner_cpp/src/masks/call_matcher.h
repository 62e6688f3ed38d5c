// Follows tool calls byte by byte, in any syntax, from after their opening mark to their end.
//
// Each syntax is translated into the JSON object {"name": ..., "arguments": {...}}, which a
// JsonMatcher holds to the tool's schema. The masks and the reply's `tool_calls` both come from
// that one translation, so they cannot disagree.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "prompt/tool_format.h"
#include "schema/json_matcher.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

// The calls that a reply may make.
struct CallRules {
  const Schema* schema = nullptr;
  Node marked = kNothing;  // as the model's format has them
  // Where no mask has steered it, a call may use either of the usual keys for its arguments. The
  // first node has the name before the arguments, and the second also after them.
  Node unmarked = kNothing, name_first_or_last = kNothing;
  Node loose = kNothing;  // any object that has only a call's keys, and names only an offered tool
  ToolFormat format{};
  bool several = false;

  // What follows a call's mark in the thinking, where the masks wait for the arguments.
  Node after_free_mark() const {
    return format.syntax == CallSyntax::kObject ? name_first_or_last : marked;
  }
};

// The JSON of a call so far, without white space.
struct CallText {
  std::string json;
  std::optional<std::string> name;  // once it is known, and the arguments have begun
  std::string arguments;
  bool whole = false;  // the arguments have ended
};

class CallMatcher {
  enum Phase : uint8_t {
    kStart,
    kLanguage,  // of a fence
    kJson,
    kBeforeItem,  // of a list of calls
    kAfterItem,
    kName,
    kBeforeKey,  // these four are for the arguments of tags and Python
    kKey,
    kBeforeValue,
    kLiteral,    // a value in JSON or in Python
    kTag,        // after the < of <parameter= or </function>
    kPlainText,  // a value between tags that has no quotes
    kDone,
  };

 public:
  // As JsonMatcher's states, it is for a depth-first search.
  class State {
    friend class CallMatcher;

    const char* expected = "";  // the rest of a tag or a word, which has been translated already
    Phase phase = kStart;
    CallSyntax syntax = CallSyntax::kObject;
    Node root = kNothing;
    uint8_t spaces = 0, held_size = 0;
    char quote = 0;  // that ends the literal's string at hand
    bool escaped = false, has_key = false, has_arguments = false, fenced = false;
    char held[32];  // plain text that may yet be a number, a constant or the closing tag

   public:
    JsonMatcher::State json;

    // Whether the arguments have begun, in Python with a keyword. Before that it may be other text.
    bool is_call() const {
      return has_arguments &&
             !(syntax == CallSyntax::kPython && (phase == kBeforeKey || phase == kKey));
    }
    bool done() const { return phase == kDone && !*expected; }
    bool is_fenced() const { return fenced; }
    bool is_bare_object() const { return syntax == CallSyntax::kObject && !fenced; }
    // Whether the next byte goes to the JsonMatcher as it is.
    bool reads_json() const { return phase == kJson && !*expected; }
    bool holds_text() const { return held_size > 0; }
    std::string_view delimiters() const;  // see enter_json_string()
    // The white space that the templates write here, or 0.
    char space_in_call() const;
  };

  // Both must outlive this object. If there is a `transcript`, the states must form one line, and
  // each call is added to it as it comes.
  CallMatcher(const CallRules& rules, JsonMatcher& json,
              std::vector<CallText>* transcript = nullptr)
      : rules_(rules), json_(json), transcript_(transcript) {}

  void start(State& state, CallSyntax syntax, Node root);
  // After false, the state is of no use.
  bool step(State& state, uint8_t byte);

  // If the state is in an open string between tags or in Python, this makes it that of the same
  // string in JSON, which treats all bytes alike but the delimiters(). Otherwise it returns false.
  bool enter_json_string(State& state);

 private:
  bool start_byte(State& s, uint8_t byte);
  bool begin_call(State& s);
  bool json_byte(State& s, uint8_t byte);
  bool name_byte(State& s, uint8_t byte);
  bool begin_key(State& s);
  bool end_call(State& s);
  bool key_byte(State& s, uint8_t byte);
  bool begin_value(State& s, uint8_t byte);
  bool literal_byte(State& s, uint8_t byte);
  bool quoted_byte(State& s, uint8_t byte);
  bool plain_byte(State& s, uint8_t byte);
  bool is_whole_value(State s, std::string_view json);

  bool feed(State& s, std::string_view json);
  void transcribe(char byte, int depth_before, int depth);
  bool feed_text(State& s, std::string_view text);
  bool could_feed(const State& s, std::string_view json);

  const CallRules& rules_;
  JsonMatcher& json_;
  std::vector<CallText>* const transcript_;
};

}  // namespace qnn_llama::schema

// Follows a JSON text byte by byte, and refuses the first byte after which it cannot fit its
// schema.
//
// JSON's syntax says by itself where a value starts and ends. So one stack serves all of a schema's
// alternatives, and each level holds the shapes that are still possible there. This is a
// determinized visibly pushdown automaton (Alur and Madhusudan, 2004): nested alternatives add up,
// and do not multiply.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "schema/lexers.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

class JsonMatcher {
  struct Span {
    uint32_t begin = 0, end = 0;
    bool empty() const { return begin == end; }
  };
  // An open array or object, or the document.
  struct Level {
    Span options;
    uint32_t count = 0;     // of the items or keys so far
    uint32_t last_key = 0;  // in keys_
    uint32_t parent = 0;    // in levels_
    uint8_t depth = 0;
    bool is_object = false;
  };
  enum Phase : uint8_t { kBeforeValue, kAfterValue, kBeforeKey, kAfterKey, kKey, kString, kBare };

 public:
  // Small enough to copy for each byte. Its lists lie in the matcher's pools, where a step only
  // writes past the ends that its state knows. So a step spoils the states that were made from the
  // same one before, and no other: just what a depth-first search needs.
  class State {
    friend class JsonMatcher;

    Level level;
    Span text;          // of the string, literal or number so far; it ends its pool
    Span words;         // those that start with that text
    uint32_t room = 0;  // a string of any text may have this length
    uint32_t levels_end = 0, options_end = 0, keys_end = 0, words_end = 0;
    Character character;
    Number number;
    Phase phase = kBeforeValue;
    uint16_t spaces = 0;

   public:
    int depth() const { return level.depth; }
    bool in_string() const { return phase == kKey || phase == kString; }
    bool at_start_of_string() const { return in_string() && text.empty(); }
    bool after_separator() const;  // right after a comma or a colon
    // Whether nothing has come yet, not even white space.
    bool at_start() const { return depth() == 0 && phase == kBeforeValue && spaces == 0; }
    // How many more characters the string may take, whichever they are. 0 where that does not
    // decide about all texts of up to `longest` characters.
    uint32_t free_characters(uint32_t longest) const;
  };

  // `schema` must outlive this object, and stay as it is.
  explicit JsonMatcher(const Schema& schema);

  // Goes on to a new document.
  void start(State& state, Node root);
  // After false, the state is of no use.
  bool step(State& state, uint8_t byte);
  bool complete(State state);
  // Frees the words and options that a state has left behind, which spoils all other states.
  void compact(State& state);

 private:
  // A shape that a level may still have.
  struct Option {
    const Shape* shape;
    Node child;        // what the value at hand must be
    uint32_t missing;  // required properties that have not come
    uint32_t unused;   // the same of all that can come
  };
  struct Key {
    Span text;
    uint32_t previous;
  };

  bool begin_value(State& s, uint8_t byte);
  bool begin_scalar(State& s, Phase phase);
  bool open(State& s, Shape::Kind kind);
  bool next_member(State& s);
  bool begin_key(State& s);
  bool close(State& s);
  bool string_byte(State& s, uint8_t byte);
  bool bare_byte(State& s, uint8_t byte);
  bool end_key(State& s);
  bool end_scalar(State& s);
  bool end_value(State& s);

  template <typename Visit>
  void for_each_shape(const State& s, Visit visit);
  template <typename Keep>
  bool filter(State& s, Keep keep);
  void sort_words(State& s, uint32_t begin);
  Span narrowed(const State& s, Character::Range next) const;
  bool fits(const State& s, Node node) const {
    return s.depth() + schema_.depth(node) <= kMaxDepth;
  }
  std::u32string_view view(Span text) const {
    return {text_.data() + text.begin, text.end - text.begin};
  }

  const Schema& schema_;
  std::vector<Level> levels_;
  std::vector<Option> options_;
  std::vector<Key> keys_;
  std::vector<const Word*> words_;
  std::vector<char32_t> text_;
  // For each node, the last search that visited it, and the last in which the value fitted it.
  std::vector<uint64_t> visited_, fitted_;
  uint64_t search_ = 0;
};

}  // namespace qnn_llama::schema

// Follows a JSON text byte by byte, and refuses the first byte after which it cannot fit its
// schema.
//
// JSON's syntax says by itself where a value starts and ends. So one stack serves all of a schema's
// alternatives, and each level holds the shapes that are still possible there. This is a
// determinized visibly pushdown automaton (Alur and Madhusudan, 2004): nested alternatives add up,
// and do not multiply.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "schema/lexers.h"
#include "schema/schema.h"

namespace qnn_llama::schema {

class JsonMatcher {
  struct Span {
    uint32_t begin = 0, end = 0;
    bool empty() const { return begin == end; }
  };
  static constexpr uint32_t kNoneSeen = UINT32_MAX;
  // An open array or object, or the document.
  struct Level {
    Span options;
    uint32_t count = 0;              // of the items or keys so far
    uint32_t last_seen = kNoneSeen;  // in seen_
    uint32_t parent = 0;             // in levels_
    uint8_t depth = 0;
    bool is_object = false;
  };
  enum Phase : uint8_t { kBeforeValue, kAfterValue, kBeforeKey, kAfterKey, kKey, kString, kBare };
  // A kind of number, or a pattern of a string or key, that the text so far can still fit.
  struct Thread {
    const Shape* shape;  // for a key, its object
    const Automaton* pattern;
    uint32_t max;  // length
    Automaton::State state;
  };

 public:
  // Small enough to copy for each byte. Its lists lie in the matcher's pools, where a step only
  // writes past the ends that its state knows. So a step spoils the states that were made from the
  // same one before, and no other: just what a depth-first search needs.
  class State {
    friend class JsonMatcher;

    Level level;
    Span text;   // of the string, literal or number so far; it ends its pool
    Span words;  // those that start with that text
    Span threads;
    const std::vector<Thread>* thread_pool = nullptr;
    uint32_t room = 0;  // a string of any text may have this length
    uint32_t levels_end = 0, options_end = 0, seen_end = 0, words_end = 0, threads_end = 0;
    Character character;
    Number number;
    Phase phase = kBeforeValue;
    bool keys_are_scarce = false;
    uint16_t spaces = 0;

    uint32_t length() const { return text.end - text.begin; }

   public:
    int depth() const { return level.depth; }
    bool in_string() const { return phase == kKey || phase == kString; }
    bool in_bare_value() const { return phase == kBare; }  // a number, true, false or null
    bool at_start_of_string() const { return in_string() && text.empty(); }
    bool after_separator() const;  // right after a comma or a colon

    // Whether a string may go on with more than a few words. What it may go on with is then any
    // text of free_characters(), that of a pattern, or what is left after keep_only_words().
    bool in_open_string() const;
    uint32_t free_characters() const { return room - std::min(room, length()); }
    bool has_patterns() const { return !threads.empty(); }
    // Calls `visit` with each automaton, its state, and the most characters that may follow.
    template <typename Visit>
    void for_each_pattern(Visit visit) const {
      for (uint32_t i = threads.begin; i < threads.end; ++i) {
        const Thread& thread = (*thread_pool)[i];
        visit(*thread.pattern, thread.state, thread.max - length());
      }
    }
    // Whether some text of those patterns leads to none but keys that are taken.
    bool has_scarce_keys() const { return phase == kKey && keys_are_scarce; }
    void keep_only_words() { room = 0, threads = {}; }
  };

  // `schema` must outlive this object, and stay as it is.
  explicit JsonMatcher(const Schema& schema);

  // Goes on to a new document.
  void start(State& state, Node root);
  // After false, the state is of no use.
  bool step(State& state, uint8_t byte);
  bool step_over(State& state, std::string_view text) {
    return std::all_of(text.begin(), text.end(), [&](char byte) { return step(state, byte); });
  }
  bool complete(State state);
  // Frees the words, threads and options that a state has left behind, which spoils all other
  // states.
  void compact(State& state);

 private:
  // A shape that a level may still have.
  struct Option {
    const Shape* shape;
    Node child;        // what the value at hand must be
    uint32_t missing;  // required properties that have not come
    uint32_t next;     // the first property that can still come
  };
  // A level's key, or its item that may not come again.
  struct Seen {
    Span text;
    bool is_string;
    uint32_t previous;
  };
  // What an option allows as its next key.
  struct NextKeys {
    Span properties;
    bool others = false;
  };

  // json_matcher.cpp: arrays, objects and what stands between values.
  bool begin_value(State& s, uint8_t byte);
  bool open(State& s, Shape::Kind kind);
  bool next_member(State& s);
  bool close(State& s);
  bool end_value(State& s);
  void remember(State& s);
  bool was_seen(const State& s, std::u32string_view text, bool is_string) const;

  // json_keys.cpp
  NextKeys next_keys(const State& s, const Option& option) const;
  bool has_next_key(const State& s, const Option& option) const;
  bool begin_key(State& s);
  bool end_key(State& s);
  Node value_of_other(const State& s, const Shape& object, std::u32string_view key) const;
  std::vector<std::u32string_view> taken_keys(const State& s, const Shape& object,
                                              std::u32string_view start) const;
  bool can_start(const State& s, const Shape& object, const Shape::KeyGroup& group) const;
  bool is_scarce(const State& s, const Shape& object, const Shape::KeyGroup& group) const;
  bool follows_taken_key(const State& s) const;
  bool leads_to_new_key(const State& s, const Thread& thread, Character::Range next) const;

  // json_scalars.cpp
  bool begin_scalar(State& s, Phase phase);
  bool string_byte(State& s, uint8_t byte);
  bool takes(const State& s, const Thread& thread, Character::Range next) const;
  bool bare_byte(State& s, uint8_t byte);
  bool end_scalar(State& s);
  void sort_words(State& s, uint32_t begin);
  Span narrowed(const State& s, Character::Range next) const;

  template <typename T>
  static void put(std::vector<T>& pool, uint32_t& end, T value) {
    if (end == pool.size()) pool.resize(2 * pool.size());
    pool[end++] = value;
  }
  // Keeps the members of `list` for which `keep` holds, as it leaves them, in a new list at the end
  // of their pool. Returns whether any is left.
  template <typename T, typename Keep>
  static bool filter(std::vector<T>& pool, Span& list, uint32_t& end, Keep keep) {
    const uint32_t begin = end;
    for (uint32_t i = list.begin; i < list.end; ++i) {
      if (T member = pool[i]; keep(member)) put(pool, end, member);
    }
    list = {begin, end};
    return !list.empty();
  }
  template <typename Keep>
  bool filter_options(State& s, Keep keep) {
    return filter(options_, s.level.options, s.options_end, keep);
  }
  // Visits the shapes that the value at hand may have. Those with no value, or none within the
  // greatest depth, are left out: that is why no state is a dead end.
  template <typename Visit>
  void for_each_shape(const State& s, Visit visit) {
    ++search_;
    for (uint32_t i = s.level.options.begin; i < s.level.options.end; ++i) {
      const Node node = options_[i].child;
      if (std::exchange(visited_[node], search_) == search_) continue;
      for (const Shape& shape : schema_.shapes(node)) {
        if (s.depth() + shape.depth <= kMaxDepth) visit(shape);
      }
    }
  }
  bool fits(const State& s, Node node) const {
    return s.depth() + schema_.depth(node) <= kMaxDepth;
  }
  std::u32string_view view(Span text) const {
    return {text_.data() + text.begin, text.end - text.begin};
  }

  const Schema& schema_;
  std::vector<Level> levels_;
  std::vector<Option> options_;
  std::vector<Seen> seen_;
  std::vector<Thread> threads_;
  std::vector<const Word*> words_;
  std::vector<char32_t> text_;
  // For each node, the last search that visited it, and the last in which the value fitted it.
  std::vector<uint64_t> visited_, fitted_;
  uint64_t search_ = 0;
};

}  // namespace qnn_llama::schema

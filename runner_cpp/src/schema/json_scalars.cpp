// The part of JsonMatcher that follows strings, numbers and literals.
#include <algorithm>

#include "schema/json_matcher.h"

namespace qnn_llama::schema {

bool JsonMatcher::begin_scalar(State& s, Phase phase) {
  const bool is_string = phase == kString;
  const uint32_t first_word = s.words_end, first_thread = s.threads_end;
  bool any_text = false;
  s.room = 0;
  for_each_shape(s, [&](const Shape& shape) {
    if (shape.kind == (is_string ? Shape::kConstant : Shape::kLiteral)) {
      if (!shape.is_unique || !was_seen(s, shape.text, is_string))
        put(words_, s.words_end, &shape.text);
    } else if (is_string ? shape.pattern != nullptr
                         : shape.kind == Shape::kInteger || shape.kind == Shape::kNumber) {
      put(threads_, s.threads_end, {&shape, shape.pattern, shape.max, Automaton::kStart});
    } else if (is_string && shape.kind == Shape::kString) {
      any_text = true;
      s.room = std::max(s.room, shape.max);
    }
  });
  sort_words(s, first_word);
  s.threads = {first_thread, s.threads_end};
  s.number = {};
  s.keys_are_scarce = false;
  s.text.begin = s.text.end;
  s.phase = phase;
  return any_text || !s.words.empty() || !s.threads.empty();
}

bool JsonMatcher::string_byte(State& s, uint8_t byte) {
  if (byte == '"' && s.character.whole()) return s.phase == kKey ? end_key(s) : end_scalar(s);
  if (!s.character.feed(byte)) return false;
  if (s.keys_are_scarce) s.keys_are_scarce = follows_taken_key(s);
  const bool free = s.length() < s.room;
  if (!s.character.whole()) {
    const auto can_come = [&](Character::Range range) {
      const auto takes_it = [&](const Thread& thread) { return takes(s, thread, range); };
      return !narrowed(s, range).empty() || std::any_of(threads_.begin() + s.threads.begin,
                                                        threads_.begin() + s.threads.end, takes_it);
    };
    return free || can_come(s.character.ranges()[0]) || can_come(s.character.ranges()[1]);
  }
  const int32_t value = s.character.value();
  s.words = narrowed(s, {value, value});
  const bool matches = filter(threads_, s.threads, s.threads_end, [&](Thread& thread) {
    if (s.keys_are_scarce && !takes(s, thread, {value, value})) return false;
    thread.state = thread.pattern->next(thread.state, value);
    return s.length() < thread.max &&
           thread.pattern->can_end(thread.state, thread.max - s.length() - 1);
  });
  put<char32_t>(text_, s.text.end, value);
  return free || matches || !s.words.empty();
}

// Whether a pattern's thread can go on with a character of this range.
bool JsonMatcher::takes(const State& s, const Thread& thread, Character::Range next) const {
  const auto can_end = [&](Character::Range, Automaton::State state) {
    return thread.pattern->can_end(state, thread.max - s.length() - 1);
  };
  return s.length() < thread.max && thread.pattern->any_step(thread.state, next, can_end) &&
         (!s.keys_are_scarce || leads_to_new_key(s, thread, next));
}

// Leaves the state as it was if it returns false.
bool JsonMatcher::bare_byte(State& s, uint8_t byte) {
  State next = s;
  next.words = narrowed(s, {byte, byte});
  put<char32_t>(text_, next.text.end, byte);
  if (!next.number.feed(byte)) next.threads = {};
  const bool is_number =
      filter(threads_, next.threads, next.threads_end, [&](const Thread& thread) {
        const Shape& shape = *thread.shape;
        return (shape.kind == Shape::kNumber || next.number.may_be_integer()) &&
               (!shape.numbers || shape.numbers->can_start_with(view(next.text)));
      });
  if (!is_number && next.words.empty()) return false;
  s = next;
  return true;
}

bool JsonMatcher::end_scalar(State& s) {
  const std::u32string_view text = view(s.text);
  const bool is_string = s.phase == kString;
  bool must_remember = false;
  for_each_shape(s, [&](const Shape& shape) {
    const bool is_free = is_string && shape.kind == Shape::kString && !shape.pattern;
    const bool matches = is_free ? text.size() >= shape.min && text.size() <= shape.max
                                 : shape.kind == (is_string ? Shape::kConstant : Shape::kLiteral) &&
                                       text == shape.text;
    if (!matches || (shape.is_unique && was_seen(s, text, is_string))) return;
    fitted_[shape.node] = search_;
    must_remember |= shape.is_unique;
  });
  for (uint32_t i = s.threads.begin; i < s.threads.end; ++i) {
    const Shape& shape = *threads_[i].shape;
    if (is_string ? shape.pattern->accepts(threads_[i].state)
                  : s.number.complete() && (!shape.numbers || shape.numbers->contains(text))) {
      fitted_[shape.node] = search_;
    }
  }
  if (must_remember) remember(s);
  return end_value(s);
}

// Makes the pool's words from `begin` on those of the state.
void JsonMatcher::sort_words(State& s, uint32_t begin) {
  s.words = {begin, s.words_end};
  const auto first = words_.begin() + begin, last = words_.begin() + s.words_end;
  const auto before = [](const Word* a, const Word* b) { return *a < *b; };
  if (!std::is_sorted(first, last, before)) std::sort(first, last, before);
}

// The state's words that go on with a character of this range.
JsonMatcher::Span JsonMatcher::narrowed(const State& s, Character::Range next) const {
  const size_t at = s.length();
  const auto first_above = [&](uint32_t begin, int32_t limit) -> uint32_t {
    const auto within = [&](const Word* word) {
      return word->size() == at || int32_t((*word)[at]) <= limit;
    };
    return std::partition_point(words_.begin() + begin, words_.begin() + s.words.end, within) -
           words_.begin();
  };
  const uint32_t begin = first_above(s.words.begin, next.low - 1);
  return {begin, first_above(begin, next.high)};
}

}  // namespace qnn_llama::schema

// The part of JsonMatcher that follows keys. An object's properties come in their order, and then
// any other keys.
#include <algorithm>

#include "schema/json_matcher.h"

namespace qnn_llama::schema {
namespace {

using Range = Character::Range;
using Keys = std::vector<std::u32string_view>;

constexpr Range kAnyCharacter = {0, 0x10FFFF};

// Whether a text that leads to `state` can go on with a character of `next`, and end within `room`
// as something else than the `taken` endings. Only texts that start one of those need a closer
// look.
bool has_other_ending(const Automaton& pattern, Automaton::State state, uint32_t room, Range next,
                      Keys taken) {
  struct Place {
    Automaton::State state;
    uint32_t room;
    Range next;
    Keys taken;
  };
  for (std::vector<Place> places = {{state, room, next, std::move(taken)}}; !places.empty();) {
    const Place place = std::move(places.back());
    places.pop_back();
    const auto leads_elsewhere = [&](Range part, Automaton::State after) {
      if (!pattern.can_end(after, place.room - 1)) return false;
      for (int32_t character = part.low; character <= part.high; ++character) {
        Keys rests;
        for (const std::u32string_view key : place.taken) {
          if (!key.empty() && key[0] == char32_t(character)) rests.push_back(key.substr(1));
        }
        const bool is_taken = std::count(rests.begin(), rests.end(), U"");
        if (rests.empty() || (pattern.accepts(after) && !is_taken)) return true;
        places.push_back({after, place.room - 1, kAnyCharacter, std::move(rests)});
      }
      return false;
    };
    if (place.room > 0 && pattern.any_step(place.state, place.next, leads_elsewhere)) return true;
  }
  return false;
}

}  // namespace

JsonMatcher::NextKeys JsonMatcher::next_keys(const State& s, const Option& option) const {
  const Shape& shape = *option.shape;
  const uint32_t count = s.level.count, size = shape.properties.size();
  if (count >= shape.max) return {};
  uint32_t required = option.missing > 0 ? option.next : size;
  while (required < size && !shape.properties[required].required) ++required;
  if (count + option.missing == shape.max) return {{required, required + 1}};
  uint32_t end = std::min(required + 1, size);
  if (count + 1 < shape.min && !fits(s, shape.rest)) {  // enough properties must be left
    uint32_t last = size;
    for (uint32_t needed = shape.min - count; needed > 0 && last > option.next;) {
      needed -= fits(s, shape.properties[--last].value);
    }
    end = std::min(end, last + 1);
  }
  return {{option.next, end}, option.missing == 0};
}

bool JsonMatcher::has_next_key(const State& s, const Option& option) const {
  const Shape& shape = *option.shape;
  const auto [properties, others] = next_keys(s, option);
  for (uint32_t i = properties.begin; i < properties.end; ++i) {
    if (fits(s, shape.properties[i].value)) return true;
  }
  const auto has_key = [&](const Shape::KeyGroup& group) { return can_start(s, shape, group); };
  return others && (fits(s, shape.rest) ||
                    std::any_of(shape.key_groups.begin(), shape.key_groups.end(), has_key));
}

// Lists the keys that may come next, and returns whether any may.
bool JsonMatcher::begin_key(State& s) {
  const uint32_t first_word = s.words_end, first_thread = s.threads_end;
  s.room = 0;
  s.keys_are_scarce = false;
  for (uint32_t i = s.level.options.begin; i < s.level.options.end; ++i) {
    const Shape& shape = *options_[i].shape;
    const auto [properties, others] = next_keys(s, options_[i]);
    for (const uint32_t index : shape.by_name) {
      const Shape::Property& property = shape.properties[index];
      if (index >= properties.begin && index < properties.end && fits(s, property.value)) {
        put(words_, s.words_end, &property.name);
      }
    }
    if (!others) continue;
    if (fits(s, shape.rest)) s.room = kUnbounded;
    for (const Shape::KeyGroup& group : shape.key_groups) {
      if (!can_start(s, shape, group)) continue;
      put(threads_, s.threads_end, {&shape, group.pattern, group.max, Automaton::kStart});
      s.keys_are_scarce |= is_scarce(s, shape, group);
    }
  }
  sort_words(s, first_word);
  s.threads = {first_thread, s.threads_end};
  s.text.begin = s.text.end;
  s.phase = kKey;
  return s.room > 0 || !s.words.empty() || !s.threads.empty();
}

bool JsonMatcher::end_key(State& s) {
  const std::u32string_view name = view(s.text);
  if (was_seen(s, name, /*is_string=*/true)) return false;
  remember(s);
  const bool possible = filter_options(s, [&](Option& option) {
    const Shape& shape = *option.shape;
    const auto [properties, others] = next_keys(s, option);
    if (const Shape::Property* property = shape.find(name)) {
      const uint32_t index = property - shape.properties.data();
      option = {&shape, property->value, option.missing - property->required, index + 1};
      return index >= properties.begin && index < properties.end && fits(s, option.child);
    }
    option.child = value_of_other(s, shape, name);
    option.next = shape.properties.size();
    return others && fits(s, option.child);
  });
  s.phase = kAfterKey;
  // A call without marks competes with the content's schema, which may allow any arguments.
  const auto is_call = [](const Option& option) { return option.shape->is_call; };
  const Option* options = options_.data();
  if (++s.level.count > 1 &&
      std::any_of(options + s.level.options.begin, options + s.level.options.end, is_call)) {
    filter_options(s, is_call);
  }
  return possible;
}

Node JsonMatcher::value_of_other(const State& s, const Shape& object,
                                 std::u32string_view key) const {
  for (const auto& [pattern, max, value] : object.key_groups) {
    if (fits(s, value) && key.size() <= max && pattern->accepts(pattern->run(key))) return value;
  }
  return object.rest;
}

// The keys that start with `start` and cannot come as other keys, each without that start.
Keys JsonMatcher::taken_keys(const State& s, const Shape& object, std::u32string_view start) const {
  Keys keys;
  const auto add = [&](std::u32string_view key) {
    if (key.substr(0, start.size()) == start) keys.push_back(key.substr(start.size()));
  };
  for (const Shape::Property& property : object.properties) add(property.name);
  for (uint32_t i = s.level.last_seen; i != kNoneSeen; i = seen_[i].previous)
    add(view(seen_[i].text));
  return keys;
}

// Whether the group has a key that is not taken.
bool JsonMatcher::can_start(const State& s, const Shape& object,
                            const Shape::KeyGroup& group) const {
  if (!fits(s, group.value)) return false;
  const Keys taken = taken_keys(s, object, U"");
  if (group.pattern->accepts(Automaton::kStart) && !std::count(taken.begin(), taken.end(), U"")) {
    return true;
  }
  return has_other_ending(*group.pattern, Automaton::kStart, group.max, kAnyCharacter, taken);
}

// Whether a taken key fits the group and cannot be made longer. Else none leads to a dead end.
bool JsonMatcher::is_scarce(const State& s, const Shape& object,
                            const Shape::KeyGroup& group) const {
  const Keys taken = taken_keys(s, object, U"");
  return std::any_of(taken.begin(), taken.end(), [&](std::u32string_view key) {
    const Automaton::State state = group.pattern->run(key);
    return key.size() <= group.max && group.pattern->accepts(state) &&
           !has_other_ending(*group.pattern, state, group.max - key.size(), kAnyCharacter, {});
  });
}

// Whether a taken key goes on from the one at hand with the character that is being read.
bool JsonMatcher::follows_taken_key(const State& s) const {
  const auto is_next = [&](std::u32string_view rest) {
    if (rest.empty()) return false;
    if (s.character.whole()) return rest[0] == s.character.value();
    const auto [some, others] = s.character.ranges();
    return contains({some}, rest[0]) || contains({others}, rest[0]);
  };
  for (uint32_t i = s.threads.begin; i < s.threads.end; ++i) {
    const Keys rests = taken_keys(s, *threads_[i].shape, view(s.text));
    if (std::any_of(rests.begin(), rests.end(), is_next)) return true;
  }
  return false;
}

// Whether the key at hand can go on with a character of this range, and end as a new one.
bool JsonMatcher::leads_to_new_key(const State& s, const Thread& thread, Range next) const {
  return has_other_ending(*thread.pattern, thread.state, thread.max - s.length(), next,
                          taken_keys(s, *thread.shape, view(s.text)));
}

}  // namespace qnn_llama::schema

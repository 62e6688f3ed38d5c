#include "schema/json_matcher.h"

#include <algorithm>
#include <utility>

namespace qnn_llama::schema {
namespace {

// White space in one place: enough to indent by 4, and too little to ramble.
constexpr int kSpaces = 16, kSpacesForLevel = 4;
constexpr size_t kFirstPoolSize = 1024;

template <typename T>
void put(std::vector<T>& pool, uint32_t& end, T value) {
  if (end == pool.size()) pool.resize(2 * pool.size());
  pool[end++] = value;
}

}  // namespace

bool JsonMatcher::State::after_separator() const {
  return spaces == 0 && level.count > 0 && (phase == kBeforeValue || phase == kBeforeKey);
}

uint32_t JsonMatcher::State::free_characters(uint32_t longest) const {
  if (!in_string() || !character.whole()) return 0;
  const uint32_t left = room - std::min(room, text.end - text.begin);
  return left >= longest ? longest : words.empty() ? left : 0;
}

JsonMatcher::JsonMatcher(const Schema& schema)
    : schema_(schema),
      levels_(kFirstPoolSize),
      options_(kFirstPoolSize),
      keys_(kFirstPoolSize),
      words_(kFirstPoolSize),
      text_(kFirstPoolSize),
      visited_(schema.size()),
      fitted_(schema.size()) {}

void JsonMatcher::start(State& s, Node root) {
  put(options_, s.options_end, {nullptr, root, 0, 0});
  s.level = {{s.options_end - 1, s.options_end}};
  s.phase = kBeforeValue;
}

bool JsonMatcher::step(State& s, uint8_t byte) {
  if (s.in_string()) return string_byte(s, byte);
  if (s.phase == kBare) {  // a literal or a number ends with the first byte that is not its own
    if (bare_byte(s, byte)) return true;
    const bool delimits = is_space(byte) || byte == ',' || byte == ']' || byte == '}';
    if (!delimits || !end_scalar(s)) return false;
  }
  if (is_space(byte)) return ++s.spaces <= kSpaces + kSpacesForLevel * s.depth();
  s.spaces = 0;
  const bool may_close = s.depth() > 0 && (s.phase == kAfterValue || s.level.count == 0);
  if (may_close && byte == (s.level.is_object ? '}' : ']')) return close(s);
  switch (s.phase) {
    case kBeforeValue:
      return begin_value(s, byte);
    case kBeforeKey:
      return byte == '"' && begin_key(s);
    case kAfterKey:
      s.phase = kBeforeValue;
      return byte == ':';
    default:
      return byte == ',' && s.depth() > 0 && next_member(s);
  }
}

bool JsonMatcher::complete(State s) {
  return s.depth() == 0 && (s.phase == kAfterValue || (s.phase == kBare && end_scalar(s)));
}

// Visits the shapes that the value at hand may have. Those with no value, or none within the
// greatest depth, are left out: that is why no state is a dead end.
template <typename Visit>
void JsonMatcher::for_each_shape(const State& s, Visit visit) {
  ++search_;
  for (uint32_t i = s.level.options.begin; i < s.level.options.end; ++i) {
    const Node node = options_[i].child;
    if (std::exchange(visited_[node], search_) == search_) continue;
    for (const Shape& shape : schema_.shapes(node)) {
      if (s.depth() + shape.depth <= kMaxDepth) visit(shape);
    }
  }
}

// Keeps the level's options for which `keep` holds, as it leaves them. Returns whether any is left.
template <typename Keep>
bool JsonMatcher::filter(State& s, Keep keep) {
  const uint32_t begin = s.options_end;
  for (uint32_t i = s.level.options.begin; i < s.level.options.end; ++i) {
    if (Option option = options_[i]; keep(option)) put(options_, s.options_end, option);
  }
  s.level.options = {begin, s.options_end};
  return !s.level.options.empty();
}

void JsonMatcher::compact(State& s) {
  s.words_end = 0;
  for (uint32_t i = s.words.begin; i < s.words.end; ++i) words_[s.words_end++] = words_[i];
  s.words = {0, s.words_end};
  s.options_end = s.depth() > 0 ? levels_[s.level.parent].options.end : 0;
  filter(s, [](const Option&) { return true; });
}

bool JsonMatcher::begin_value(State& s, uint8_t byte) {
  if (byte == '"') return begin_scalar(s, kString);
  if (byte == '[' || byte == '{') return open(s, byte == '[' ? Shape::kArray : Shape::kObject);
  const bool bare =
      (byte >= '0' && byte <= '9') || byte == '-' || byte == 'n' || byte == 't' || byte == 'f';
  return bare && begin_scalar(s, kBare) && bare_byte(s, byte);
}

bool JsonMatcher::begin_scalar(State& s, Phase phase) {
  const uint32_t begin = s.words_end;
  bool strings = false, integers = false, numbers = false;
  s.room = 0;
  for_each_shape(s, [&](const Shape& shape) {
    if (shape.kind == (phase == kBare ? Shape::kLiteral : Shape::kConstant))
      put(words_, s.words_end, &shape.text);
    if (shape.kind == Shape::kString) strings = true, s.room = std::max(s.room, shape.max);
    integers |= shape.kind == Shape::kInteger;
    numbers |= shape.kind == Shape::kNumber;
  });
  sort_words(s, begin);
  s.number = integers || numbers ? Number(/*integer=*/!numbers) : Number();
  s.text.begin = s.text.end;
  s.phase = phase;
  return !s.words.empty() || (phase == kBare ? integers || numbers : strings);
}

bool JsonMatcher::open(State& s, Shape::Kind kind) {
  const uint32_t begin = s.options_end;
  for_each_shape(s, [&](const Shape& shape) {
    if (shape.kind != kind) return;
    Option option{&shape, shape.item(0), 0, 0};
    for (const Shape::Property& property : shape.properties) {
      option.missing += property.required;
      option.unused += s.depth() + 1 + schema_.depth(property.value) <= kMaxDepth;
    }
    put(options_, s.options_end, option);
  });
  if (begin == s.options_end) return false;
  put(levels_, s.levels_end, s.level);
  s.level = {{begin, s.options_end}, 0, 0, s.levels_end - 1, uint8_t(s.depth() + 1),
             kind == Shape::kObject};
  if (s.level.is_object) s.phase = kBeforeKey;
  return true;
}

bool JsonMatcher::next_member(State& s) {
  s.phase = s.level.is_object ? kBeforeKey : kBeforeValue;
  return filter(s, [&](Option& option) {
    option.child = option.shape->item(s.level.count);  // for an object, that of unlisted keys
    return option.unused > 0 || fits(s, option.child);
  });
}

// Lists the keys that may come next, and returns whether any may.
bool JsonMatcher::begin_key(State& s) {
  const uint32_t begin = s.words_end;
  s.room = 0;
  for (uint32_t i = s.level.options.begin; i < s.level.options.end; ++i) {
    const Shape& shape = *options_[i].shape;
    if (s.level.count == 0 && !shape.text.empty()) {
      put(words_, s.words_end, &shape.text);
      continue;
    }
    if (fits(s, shape.rest)) s.room = kUnbounded;
    for (const Shape::Property& property : shape.properties) {
      if (fits(s, property.value)) put(words_, s.words_end, &property.name);
    }
  }
  sort_words(s, begin);
  const auto first = words_.begin() + begin;
  for (uint32_t n = 0, key = s.level.last_key; n < s.level.count; ++n, key = keys_[key].previous) {
    const std::u32string_view used = view(keys_[key].text);
    const auto last = words_.begin() + s.words.end;
    const auto from =
        std::partition_point(first, last, [&](const Word* word) { return *word < used; });
    const auto to =
        std::partition_point(from, last, [&](const Word* word) { return *word == used; });
    if (from != to) s.words.end = std::copy(to, last, from) - words_.begin();
  }
  s.text.begin = s.text.end;
  s.phase = kKey;
  return s.room > 0 || !s.words.empty();
}

bool JsonMatcher::close(State& s) {
  ++search_;
  for (uint32_t i = s.level.options.begin; i < s.level.options.end; ++i) {
    const Option& option = options_[i];
    if (option.missing == 0 && s.level.count >= option.shape->min)
      fitted_[option.shape->node] = search_;
  }
  s.level = levels_[s.level.parent];
  return end_value(s);
}

bool JsonMatcher::string_byte(State& s, uint8_t byte) {
  if (byte == '"' && s.character.whole()) return s.phase == kKey ? end_key(s) : end_scalar(s);
  if (!s.character.feed(byte)) return false;
  const bool free = s.text.end - s.text.begin < s.room;
  if (!s.character.whole()) {
    const auto [some, others] = s.character.ranges();
    return free || !narrowed(s, some).empty() || !narrowed(s, others).empty();
  }
  const int32_t value = s.character.value();
  s.words = narrowed(s, {value, value});
  put(text_, s.text.end, s.character.value());
  return free || !s.words.empty();
}

// Leaves the state as it was if it returns false.
bool JsonMatcher::bare_byte(State& s, uint8_t byte) {
  Number number = s.number;
  const Span words = narrowed(s, {byte, byte});
  if (!number.feed(byte) && words.empty()) return false;
  s.number = number;
  s.words = words;
  put<char32_t>(text_, s.text.end, byte);
  return true;
}

bool JsonMatcher::end_key(State& s) {
  const std::u32string_view name = view(s.text);
  for (uint32_t n = 0, key = s.level.last_key; n < s.level.count; ++n, key = keys_[key].previous) {
    if (view(keys_[key].text) == name) return false;
  }
  put(keys_, s.keys_end, {s.text, s.level.last_key});
  s.level.last_key = s.keys_end - 1;
  const bool first = s.level.count++ == 0;
  s.phase = kAfterKey;
  const bool possible = filter(s, [&](Option& option) {
    const Shape& shape = *option.shape;
    const Shape::Property* property = shape.find(name);
    option.child = property ? property->value : shape.rest;
    option.missing -= property && property->required;
    option.unused -= property != nullptr;
    return fits(s, option.child) && (!first || shape.text.empty() || shape.text == name);
  });
  // A call without marks competes with the content's schema, which may allow any arguments.
  const auto is_call = [](const Option& option) { return option.shape->is_call; };
  const Option* options = options_.data();
  if (!first &&
      std::any_of(options + s.level.options.begin, options + s.level.options.end, is_call)) {
    filter(s, is_call);
  }
  return possible;
}

bool JsonMatcher::end_scalar(State& s) {
  const std::u32string_view text = view(s.text);
  const auto matches = [&](const Shape& shape) {
    if (s.phase == kString) {
      return shape.kind == Shape::kString ? text.size() >= shape.min && text.size() <= shape.max
                                          : shape.kind == Shape::kConstant && text == shape.text;
    }
    if (shape.kind == Shape::kLiteral) return text == shape.text;
    return shape.kind == Shape::kInteger ? s.number.is_integer()
                                         : shape.kind == Shape::kNumber && s.number.complete();
  };
  for_each_shape(s, [&](const Shape& shape) {
    if (matches(shape)) fitted_[shape.node] = search_;
  });
  return end_value(s);
}

// Keeps the options whose child the latest search found the value to fit.
bool JsonMatcher::end_value(State& s) {
  s.phase = kAfterValue;
  s.level.count += !s.level.is_object;
  return filter(s, [&](const Option& option) { return fitted_[option.child] == search_; });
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
  const size_t at = s.text.end - s.text.begin;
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

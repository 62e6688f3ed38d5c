#include "schema/json_matcher.h"

namespace qnn_llama::schema {
namespace {

// White space in one place: enough to indent by 4, and too little to ramble.
constexpr int kSpaces = 16, kSpacesForLevel = 4;
constexpr size_t kFirstPoolSize = 1024;

}  // namespace

bool JsonMatcher::State::after_separator() const {
  return spaces == 0 && level.count > 0 && (phase == kBeforeValue || phase == kBeforeKey);
}

bool JsonMatcher::State::in_open_string() const {
  return in_string() && character.whole() && (free_characters() > 0 || has_patterns());
}

JsonMatcher::JsonMatcher(const Schema& schema)
    : schema_(schema),
      levels_(kFirstPoolSize),
      options_(kFirstPoolSize),
      seen_(kFirstPoolSize),
      threads_(kFirstPoolSize),
      words_(kFirstPoolSize),
      text_(kFirstPoolSize),
      visited_(schema.size()),
      fitted_(schema.size()) {}

void JsonMatcher::start(State& s, Node root) {
  put(options_, s.options_end, {nullptr, root, 0, 0});
  s.level = {{s.options_end - 1, s.options_end}};
  s.phase = kBeforeValue;
  s.character = {}, s.spaces = 0;  // the document before may have been left anywhere
  s.thread_pool = &threads_;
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

void JsonMatcher::compact(State& s) {
  const auto all = [](const auto&) { return true; };
  s.words_end = s.threads_end = 0;
  s.options_end = s.depth() > 0 ? levels_[s.level.parent].options.end : 0;
  filter(words_, s.words, s.words_end, all);
  filter(threads_, s.threads, s.threads_end, all);
  filter_options(s, all);
}

bool JsonMatcher::begin_value(State& s, uint8_t byte) {
  if (byte == '"') return begin_scalar(s, kString);
  if (byte == '[' || byte == '{') return open(s, byte == '[' ? Shape::kArray : Shape::kObject);
  const bool bare =
      (byte >= '0' && byte <= '9') || byte == '-' || byte == 'n' || byte == 't' || byte == 'f';
  return bare && begin_scalar(s, kBare) && bare_byte(s, byte);
}

bool JsonMatcher::open(State& s, Shape::Kind kind) {
  const uint32_t begin = s.options_end;
  for_each_shape(s, [&](const Shape& shape) {
    if (shape.kind != kind) return;
    Option option{&shape, shape.item(0), 0, 0};
    for (const Shape::Property& property : shape.properties) option.missing += property.required;
    put(options_, s.options_end, option);
  });
  if (begin == s.options_end) return false;
  put(levels_, s.levels_end, s.level);
  s.level = {{begin, s.options_end}, 0, kNoneSeen, s.levels_end - 1, uint8_t(s.depth() + 1),
             kind == Shape::kObject};
  if (s.level.is_object) s.phase = kBeforeKey;
  return true;
}

bool JsonMatcher::next_member(State& s) {
  s.phase = s.level.is_object ? kBeforeKey : kBeforeValue;
  return filter_options(s, [&](Option& option) {
    if (s.level.is_object) return has_next_key(s, option);
    option.child = option.shape->item(s.level.count);
    return fits(s, option.child);
  });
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

// Keeps the options whose child the latest search found the value to fit.
bool JsonMatcher::end_value(State& s) {
  s.phase = kAfterValue;
  s.level.count += !s.level.is_object;
  return filter_options(s, [&](const Option& option) { return fitted_[option.child] == search_; });
}

// Adds the text that just ended to those that the level has seen.
void JsonMatcher::remember(State& s) {
  put(seen_, s.seen_end, {s.text, s.in_string(), s.level.last_seen});
  s.level.last_seen = s.seen_end - 1;
}

bool JsonMatcher::was_seen(const State& s, std::u32string_view text, bool is_string) const {
  for (uint32_t i = s.level.last_seen; i != kNoneSeen; i = seen_[i].previous) {
    if (seen_[i].is_string == is_string && view(seen_[i].text) == text) return true;
  }
  return false;
}

}  // namespace qnn_llama::schema

#include "schema/strings/token_groups.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

namespace qnn_llama::schema {
namespace {

using State = Automaton::State;

constexpr size_t kSmallGroup = 16;    // below this, it is faster to run each token
constexpr size_t kLargeGroup = 1000;  // from this on, it is faster to add a whole mask
constexpr uint32_t kLongTail = 16;    // the search for a reach gives up beyond this,
constexpr size_t kManyStates = 32;    // or this
constexpr size_t kResults = 16;

// Patterns tend to treat spaces and line ends apart, and few tokens have one beyond ASCII.
CharSet without_rare_spaces(CharSet set) {
  set.insert(set.end(), {{0xA1, 0x167F},
                         {0x1681, 0x1FFF},
                         {0x200B, 0x2027},
                         {0x202A, 0x202E},
                         {0x2030, 0x205E},
                         {0x2060, 0x2FFF},
                         {0x3001, 0xD7FF},
                         {0xE000, 0xFEFE},
                         {0xFF00, 0x10FFFF}});
  return set;
}

// A tail belongs to the first that holds it.
const std::vector<CharSet>& alphabets() {
  static const std::vector<CharSet> all = {
      {{'a', 'z'}},
      {{'A', 'Z'}, {'a', 'z'}},
      {{'0', '9'}},
      word_characters(),
      {{' ', ' '}},
      {{' ', '~'}},
      {{0x430, 0x44F}},    // Russian small letters
      {{0x3040, 0x30FF}},  // kana
      {{0x4E00, 0x9FA5}},  // Chinese characters
      {{0xAC00, 0xD7A3}},  // Hangul
      {{0x100, 0x167F}},   // most other scripts
      without_rare_spaces({}),
      {{'A', 'Z'}, {'a', 'z'}, {0xC0, 0x167F}, {0x1E00, 0x1EFF}},  // words with accents
      without_rare_spaces({{' ', '~'}}),
  };
  return all;
}

size_t alphabet_of(std::u32string_view tail) {
  const auto holds_tail = [tail](const CharSet& set) {
    return std::all_of(tail.begin(), tail.end(), [&](char32_t c) { return contains(set, c); });
  };
  return std::find_if(alphabets().begin(), alphabets().end(), holds_tail) - alphabets().begin();
}

// None if there is an escape, a character of no alphabet, or an unfinished one.
std::optional<std::u32string> plain_text(std::string_view bytes) {
  std::u32string text;
  Character character;
  for (const char byte : bytes) {
    if (byte == '\\' || !character.feed(byte)) return std::nullopt;
    if (!character.whole()) continue;
    if (!contains(alphabets().back(), character.value())) return std::nullopt;
    text += character.value();
  }
  return character.whole() ? std::optional(text) : std::nullopt;
}

}  // namespace

TokenGroups::TokenGroups(const Tokenizer& tokenizer, int size, const Vocabulary& vocabulary)
    : none_(size), results_(kResults, {nullptr, 0, 0, none_}) {
  std::vector<TokenTrie::Token> others;
  std::map<std::pair<char32_t, size_t>, size_t> places;  // in groups_
  for (int32_t id = 0; id < size; ++id) {
    if (!vocabulary.within_string.back().allows(id)) continue;
    const auto text = plain_text(tokenizer.bytes(id));
    if (!text) {
      others.emplace_back(tokenizer.bytes(id), id);
      continue;
    }
    const char32_t head = text->front() < 128 ? text->front() : 0;
    const auto tail = std::u32string_view(*text).substr(head ? 1 : 0);
    const size_t alphabet = alphabet_of(tail);
    const auto [place, is_new] = places.try_emplace({head, alphabet}, groups_.size());
    if (is_new) groups_.push_back({head, alphabet, 0, {}, {}});
    Group& group = groups_[place->second];
    ++group.size;
    group.rows.resize(std::max(group.rows.size(), tail.size() + 1));
    group.rows[tail.size()].ids.push_back(id);
    group.rows[tail.size()].tails += tail;
  }
  for (Group& group : groups_) {
    if (group.size < kLargeGroup) continue;
    group.short_tokens = none_;
    for (size_t length = 0; length < group.rows.size() && length <= kLongTail; ++length) {
      for (const int32_t id : group.rows[length].ids) group.short_tokens->allow(id);
    }
  }
  ungrouped_ = TokenTrie(std::move(others));
  reaches_.reserve(groups_.size());
}

void TokenGroups::forget() {
  for (Result& result : results_) result.automaton = nullptr;
}

void TokenGroups::allow(const Automaton& automaton, State state, uint32_t room, TokenMask& mask) {
  room = std::min(room, automaton.most_room_needed() + Vocabulary::kLongest);  // more is the same
  const auto is_it = [&](const Result& result) {
    return result.automaton == &automaton && result.state == state && result.room == room;
  };
  const auto found = std::find_if(results_.begin(), results_.end() - 1, is_it);
  std::rotate(results_.begin(), found, found + 1);
  Result& result = results_.front();
  if (!is_it(result)) {
    result.automaton = &automaton, result.state = state, result.room = room;
    result.tokens = none_;
    find(automaton, state, room, result.tokens);
  }
  mask.allow(result.tokens);
}

void TokenGroups::find(const Automaton& automaton, State start, uint32_t room, TokenMask& mask) {
  reaches_.clear();
  if (room == 0) return;
  for (const Group& group : groups_) {
    const State state = group.head ? automaton.next(start, group.head) : start;
    const uint32_t left = group.head ? room - 1 : room;
    if (!automaton.can_end(state, left)) continue;
    const Reach known = group.size < kSmallGroup ? Reach{state, left, group.alphabet, 0, left}
                                                 : reach(automaton, state, left, group.alphabet);
    uint32_t length = 0;
    if (group.short_tokens && known.sure >= kLongTail) {
      mask.allow(*group.short_tokens);
      length = kLongTail + 1;
    }
    for (; length < group.rows.size() && length <= known.possible; ++length) {
      const Row& row = group.rows[length];
      if (length <= known.sure) {
        for (const int32_t id : row.ids) mask.allow(id);
        continue;
      }
      for (size_t i = 0; i < row.ids.size(); ++i) {
        State end = state;
        for (uint32_t at = 0; at < length && end != Automaton::kDead; ++at) {
          end = automaton.next(end, row.tails[i * length + at]);
        }
        if (automaton.can_end(end, left - length)) mask.allow(row.ids[i]);
      }
    }
  }
}

// Follows all tails of the alphabet at once, as the set of states in which they end.
TokenGroups::Reach TokenGroups::reach(const Automaton& automaton, State state, uint32_t room,
                                      size_t alphabet) {
  for (const Reach& known : reaches_) {
    if (known.state == state && known.room == room && known.alphabet == alphabet) return known;
  }
  Reach& reach = reaches_.emplace_back(Reach{state, room, alphabet, 0, room});
  states_.assign(1, state);
  bool all_fit = true;
  for (uint32_t length = 1; length <= std::min(room, kLongTail); ++length) {
    next_states_.clear();
    const auto collect = [&](Automaton::Range, State next) {
      if (!automaton.can_end(next, room - length)) {
        all_fit = false;
      } else if (!std::count(next_states_.begin(), next_states_.end(), next)) {
        next_states_.push_back(next);
      }
      return next_states_.size() > kManyStates;
    };
    for (const State from : states_) {
      for (const Automaton::Range range : alphabets()[alphabet]) {
        if (automaton.any_step(from, range, collect)) return reach;
      }
    }
    if (next_states_.empty()) {
      reach.possible = length - 1;
      break;
    }
    if (all_fit) reach.sure = length;
    std::sort(next_states_.begin(), next_states_.end());
    // States that lead to themselves go on so, as long as there is room.
    if (next_states_ == states_ && room >= kLongTail + automaton.most_room_needed()) {
      if (all_fit) reach.sure = room - automaton.most_room_needed();
      break;
    }
    states_.swap(next_states_);
  }
  return reach;
}

}  // namespace qnn_llama::schema

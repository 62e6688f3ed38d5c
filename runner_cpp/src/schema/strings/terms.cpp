#include "schema/strings/terms.h"

#include <algorithm>

#include "base/error.h"

namespace qnn_llama::schema {
namespace {

using Term = Terms::Term;

constexpr int kMaxDepth = 400;  // of the recursion, for a thread with a small stack

CharSet any_character() { return {{0, Terms::kEndOfText - 1}}; }

}  // namespace

Terms::Terms(size_t& steps, size_t limit) : steps_(steps), limit_(limit) {
  make(kConstant, {kNever});
  make(kConstant, {kAlways});
}

void Terms::count(size_t steps) {
  if ((steps_ += steps) <= limit_) return;
  throw Error(Code::kInvalidArgument, "its automaton is too large");
}

void Terms::check_depth(int depth) const {
  if (depth > kMaxDepth) throw Error(Code::kInvalidArgument, "it has too many optional parts");
}

Term Terms::make(Kind kind, const List& parts) {
  count(1 + parts.size());
  const auto [entry, is_new] = numbers_.try_emplace(char32_t(kind) + parts, terms_.size());
  if (is_new) terms_.push_back(&entry->first);
  return entry->second;
}

// Order, repeats and nesting of the parts make no difference, so that derivatives come round again.
Term Terms::join(Kind kind, const List& terms) {
  const Term neutral = kind == kOr ? kNever : kAlways, decisive = kind == kOr ? kAlways : kNever;
  List parts;
  for (const Term term : terms) {
    if (term == decisive) return decisive;
    if (terms_[term]->front() == kind) {
      count(terms_[term]->size() / 4);
      parts.append(*terms_[term], 1);
    } else if (term != neutral) {
      parts += term;
    }
  }
  std::sort(parts.begin(), parts.end());
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  return parts.empty() ? neutral : parts.size() == 1 ? parts[0] : make(kind, parts);
}

Term Terms::negated(Term term) {
  if (term <= kAlways) return term == kNever ? kAlways : kNever;
  return terms_[term]->front() == kNot ? terms_[term]->back() : make(kNot, {term});
}

Term Terms::character(const CharSet& set, Term next) {
  count(set.size());
  List ends;
  for (const auto [low, high] : set) ends += {char32_t(low), char32_t(high)};
  const auto [entry, is_new] = set_numbers_.try_emplace(ends, sets_.size());
  if (is_new) sets_.push_back(set);
  return make(kCharacter, {entry->second, next});
}

Term Terms::search(const Regex& regex) {
  const Term match = then(regex, kAlways);
  // After the first character, a pattern that starts with ^ can be left out.
  const auto is_anchored = [](const Regex& option) {
    return !option.parts.empty() && option.parts[0].kind == Regex::kStart;
  };
  if (std::all_of(regex.parts.begin(), regex.parts.end(), is_anchored)) return match;
  return loop(any_character(), match);
}

// A match of `regex` starts here, and `next` holds after it.
Term Terms::then(const Regex& regex, Term next) {
  count(1);
  switch (regex.kind) {
    case Regex::kCharacter:
      return character(regex.set, next);
    case Regex::kSequence:
      for (size_t i = regex.parts.size(); i-- > 0;) next = then(regex.parts[i], next);
      return next;
    case Regex::kChoice: {
      List options;
      for (const Regex& part : regex.parts) options += then(part, next);
      return any_of(options);
    }
    case Regex::kRepeat:
      return repeat(regex, next);
    case Regex::kStart:
      return all_of({make(kAfter, {kNothing}), next});
    case Regex::kEnd:
      return all_of({negated(character(any_character(), kAlways)), next});
    case Regex::kWordBoundary: {
      has_word_boundary_ = true;
      const Term behind = make(kAfter, {kWordCharacter});
      const Term ahead = character(word_characters(), kAlways);
      const Term boundary =
          any_of({all_of({behind, negated(ahead)}), all_of({negated(behind), ahead})});
      return all_of({regex.negated ? negated(boundary) : boundary, next});
    }
    default: {
      const Term ahead = then(regex.parts[0], kAlways);
      return all_of({regex.negated ? negated(ahead) : ahead, next});
    }
  }
}

Term Terms::repeat(const Regex& regex, Term next) {
  const Regex& body = regex.parts[0];
  Term term = next;
  if (regex.max == kUnbounded) {
    term = loop(body, next);
  } else {
    for (uint32_t n = regex.min; n < regex.max; ++n) term = any_of({next, then(body, term)});
  }
  for (uint32_t n = 0; n < regex.min; ++n) term = then(body, term);
  return term;
}

Term Terms::loop(const Regex& body, Term next) {
  const char32_t number = loops_.size();
  loops_.push_back(kNever);
  const Term self = make(kLoop, {number});
  std::map<Term, Term> done;
  const Term round = without(then(body, self), self, done, 0);
  loops_[number] = any_of({round, next});
  return self;
}

// Drops the ways to reach `loop` without a character: such a round adds nothing, and never ends.
Term Terms::without(Term term, Term loop, std::map<Term, Term>& done, int depth) {
  check_depth(depth);
  count(1);
  if (term == loop) return kNever;
  if (const auto known = done.find(term); known != done.end()) return known->second;
  const List& node = *terms_[term];
  if (node[0] == kLoop) return done[term] = without(loops_[node[1]], loop, done, depth + 1);
  if (node[0] != kOr && node[0] != kAnd) return term;
  List parts;
  for (size_t i = 1; i < node.size(); ++i) parts += without(node[i], loop, done, depth + 1);
  return done[term] = join(Kind(node[0]), parts);
}

Term Terms::derive(Term term, Before before, char32_t character, int depth) {
  check_depth(depth);
  count(1);
  const List& node = *terms_[term];
  switch (node[0]) {
    case kConstant:
      return term;
    case kCharacter:
      return contains(sets_[node[1]], character) ? node[2] : kNever;
    case kAfter:
      return node[1] == before ? kAlways : kNever;
    case kNot:
      return negated(derive(node[1], before, character, depth + 1));
    case kLoop:
      return derive(loops_[node[1]], before, character, depth + 1);
  }
  const uint64_t key = uint64_t(term) << 32 | character << 2 | before;
  if (const auto known = derivatives_.find(key); known != derivatives_.end()) return known->second;
  List parts;
  for (size_t i = 1; i < node.size(); ++i) parts += derive(node[i], before, character, depth + 1);
  return derivatives_[key] = join(Kind(node[0]), parts);
}

Terms::Before Terms::after(char32_t character) const {
  const bool word = has_word_boundary_ && contains(word_characters(), character);
  return word ? kWordCharacter : kOtherCharacter;
}

}  // namespace qnn_llama::schema

#include "masks/constraint.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "masks/reply_matcher.h"
#include "masks/scalar_end.h"
#include "schema/strings/token_groups.h"
#include "schema/vocabulary.h"

namespace qnn_llama {

using schema::is_space;
using schema::ReplyMatcher;
using schema::Vocabulary;
using State = ReplyMatcher::State;

class Constraint::Reply {
 public:
  Reply(const Tokenizer& tokenizer, int size, const std::vector<int32_t>& stop_ids)
      : tokenizer_(tokenizer),
        size_(size),
        vocabulary_(tokenizer, size, stop_ids),
        mask_(size),
        states_(vocabulary_.text.depth() + 1) {
    forced_.reserve(kMaxForcedBytes + 1);
  }

  void start(const ReplyRules& rules) {
    state_ = matcher_.start(rules);
    if (groups_) groups_->forget();
    spaced_as_usual_ = true;
    markers_.clear();
    for (const int32_t id : vocabulary_.controls) {
      if (matcher_.is_in_marker(tokenizer_.bytes(id))) markers_.push_back(id);
    }
    if (const std::string triggers = matcher_.triggers(); triggers != triggers_) {
      triggers_ = triggers;
      triggering_ = tokens_with(triggers);
    }
  }

  const schema::CallRules* calls() const { return matcher_.calls(); }
  const std::vector<std::string>& unenforced() const { return matcher_.unenforced(); }

  const TokenMask* allowed() {
    const bool may_end = matcher_.may_end(state_);
    if (!state_.is_free()) {
      allow_what_fits();
    } else if (!forbid_what_misfits() && may_end) {
      return nullptr;
    }
    for (const int32_t id : vocabulary_.stops) may_end ? mask_.allow(id) : mask_.forbid(id);
    if (!mask_.empty()) return &mask_;
    throw Error(Code::kInvalidArgument,
                "the model has no token with which the reply could go on or end",
                "use a chat model whose tokenizer can write all of the schema's characters");
  }

  bool in_scalar() const {
    return state_.in_value() && (state_.json.in_string() || state_.json.in_bare_value());
  }

  void keep_end_of_scalar(int32_t wanted) {
    if (mask_.allows(wanted)) return;
    TokenMask ending(size_);
    schema::allow_end_of_scalar(matcher_, state_, vocabulary_.text, tokenizer_.bytes(wanted),
                                ending);
    if (!ending.empty()) mask_ = ending;
  }

  void accept(int32_t id) {
    if (is_silent(id)) return;
    for (const char byte : tokenizer_.bytes(id)) {
      if (state_.in_json() && state_.json.depth() > 0 && !state_.json.in_string()) {
        spaced_as_usual_ &= (is_space(byte) ? byte : 0) == state_.usual_space();
      }
      if (!matcher_.step(state_, byte))
        throw Error(Code::kInternal, cat("the forbidden token ", id, " was drawn"));
    }
    matcher_.compact(state_);
  }

  // Cuts the forced text into the longest tokens, which is mostly how the tokenizer cuts it too.
  size_t forced(int32_t* out, size_t limit) {
    const bool ends_token = find_forced_text();
    std::string_view text = forced_;
    size_t count = 0;
    while (count < limit) {
      auto token = vocabulary_.text.longest(text);
      for (const int32_t id : markers_) {
        if (starts_with(text, tokenizer_.bytes(id))) token = {tokenizer_.bytes(id), id};
      }
      text.remove_prefix(token.first.size());
      if (token.first.empty() || (text.empty() && !ends_token)) break;
      out[count++] = token.second;
    }
    return count;
  }

 private:
  static constexpr size_t kMaxForcedBytes = 96;

  std::vector<int32_t> tokens_with(std::string_view bytes) const {
    std::vector<int32_t> ids;
    for (int32_t id = 0; id < size_; ++id) {
      const bool has = tokenizer_.bytes(id).find_first_of(bytes) != std::string::npos;
      if (has && !tokenizer_.is_control(id)) ids.push_back(id);
    }
    return ids;
  }

  // A control token that is no marker adds nothing to the text.
  bool is_silent(int32_t id) const {
    return tokenizer_.is_control(id) && !std::count(markers_.begin(), markers_.end(), id);
  }

  bool takes(int32_t id) {
    if (tokenizer_.is_control(id) && state_.in_value()) return false;
    if (is_silent(id)) return state_.is_free();
    State state = state_;
    const std::string_view bytes = tokenizer_.bytes(id);
    return std::all_of(bytes.begin(), bytes.end(),
                       [&](char byte) { return matcher_.step(state, byte); });
  }

  void allow_what_fits() {
    if (state_.in_json() && state_.json.in_open_string()) {
      allow_in_open_string(state_);
    } else if (State json = state_; matcher_.enter_json_string(json)) {
      allow_in_open_string(json);
      correct_for_other_syntax();
    } else {
      mask_ = vocabulary_.within_string[0];
      walk(vocabulary_.text, state_);
    }
    for (const int32_t id : markers_) {
      if (takes(id)) mask_.allow(id);
    }
  }

  // Here too many tokens fit to follow each of them.
  void allow_in_open_string(const State& from) {
    const uint32_t free = std::min(from.json.free_characters(), Vocabulary::kLongest);
    mask_ = vocabulary_.within_string[free];
    walk(vocabulary_.beyond_string, from);
    if (free == Vocabulary::kLongest) return;
    if (from.json.has_patterns()) {
      if (!groups_) groups_.emplace(tokenizer_, size_, vocabulary_);
      from.json.for_each_pattern([&](const auto& pattern, auto state, uint32_t room) {
        groups_->allow(pattern, state, room, mask_);
      });
      prune(from, [](const State& state) { return !state.json.has_scarce_keys(); });
      walk(groups_->ungrouped(), from);
    }
    State listed = from;
    listed.json.keep_only_words();
    walk(vocabulary_.text, listed);
  }

  // A string between tags or in Python takes what JSON's does, but for the tokens that may end or
  // escape something, and those that go on with a closing tag or a constant.
  void correct_for_other_syntax() {
    const std::string_view bytes = state_.delimiters();
    if (!delimiting_.count(bytes)) delimiting_.try_emplace(bytes, tokenizer_, tokens_with(bytes));
    const schema::TokenSet& tokens = delimiting_.at(bytes);
    for (const int32_t id : tokens.ids) mask_.forbid(id);
    walk(tokens.trie, state_);
    states_[0] = state_;
    const auto holds = [this](State& state, uint8_t byte) {
      return matcher_.step(state, byte) && state.holds_text();
    };
    vocabulary_.text.walk(states_.data(), holds, mask_);
  }

  // Forbids the tokens that go wrong before they reach a state that `is_safe`.
  template <typename IsSafe>
  void prune(const State& from, IsSafe is_safe) {
    if (is_safe(from)) return;
    states_[0] = from;
    const auto step = [this](State& state, uint8_t byte) { return matcher_.step(state, byte); };
    vocabulary_.text.prune(states_.data(), step, is_safe, mask_);
  }

  void walk(const schema::TokenTrie& tokens, const State& from) {
    states_[0] = from;
    const auto step = [this](State& state, uint8_t byte) { return matcher_.step(state, byte); };
    tokens.walk(states_.data(), step, mask_);
  }

  // In free text, only a token that ends it can go wrong. Returns whether any may.
  bool forbid_what_misfits() {
    mask_ = vocabulary_.all;
    bool any = false;
    for (const auto* ids : {&std::as_const(triggering_), &vocabulary_.controls}) {
      for (const int32_t id : *ids) {
        if (!takes(id)) mask_.forbid(id), any = true;
      }
    }
    prune(state_, [](const State& state) { return state.is_free() && !state.may_become_call(); });
    return any || state_.may_become_call();
  }

  // Fills forced_ with the text that must come, as the templates space it and without escapes.
  // Returns whether a token is likely to end with it, and not to take in what follows.
  bool find_forced_text() {
    forced_.clear();
    State state = state_;
    while (!state.is_free() && forced_.size() < kMaxForcedBytes) {
      if (matcher_.may_end(state)) return true;
      const bool in_string = state.in_json() && state.json.in_string();
      const std::optional<char> byte = only_byte(state, in_string);
      if (!byte) break;
      if (!spaced_as_usual_ && state.in_json() && !in_string && *byte != ':' && *byte != ',') break;
      if (const char space = state.usual_space()) forced_ += space;
      forced_ += *byte;
      matcher_.step(state, *byte);
    }
    return !forced_.empty() && state.in_json() &&
           (state.json.at_start_of_string() || (forced_.back() == ':' && !state.json.in_string()));
  }

  std::optional<char> only_byte(const State& state, bool in_string) {
    std::optional<char> only;
    for (int byte = in_string ? ' ' : '!'; byte < 256; ++byte) {
      if (State next = state; byte == '\\' || !matcher_.step(next, byte)) continue;
      if (only) return std::nullopt;
      only = char(byte);
    }
    return only;
  }

  const Tokenizer& tokenizer_;
  const int size_;
  const Vocabulary vocabulary_;
  std::map<std::string_view, schema::TokenSet> delimiting_;  // the tokens with any of these bytes
  std::optional<schema::TokenGroups> groups_;                // made for the first pattern
  ReplyMatcher matcher_;
  std::vector<int32_t> markers_;  // the control tokens that spell a marker, or a part of one
  std::string triggers_;
  std::vector<int32_t> triggering_;  // the tokens with one of those bytes

  State state_;
  bool spaced_as_usual_ = true;  // the reply's JSON, so far
  TokenMask mask_;
  std::vector<State> states_;
  std::string forced_;
};

Constraint::Constraint(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop_ids)
    : tokenizer_(tokenizer), vocab_size_(vocab_size), stop_ids_(std::move(stop_ids)) {}

Constraint::~Constraint() = default;

void Constraint::start(const ReplyRules& rules) {
  if (!reply_) reply_ = std::make_unique<Reply>(tokenizer_, vocab_size_, stop_ids_);
  reply_->start(rules);
}

const std::vector<std::string>& Constraint::unenforced() const { return reply_->unenforced(); }
const schema::CallRules* Constraint::calls() const { return reply_->calls(); }
const TokenMask* Constraint::allowed() { return reply_->allowed(); }
bool Constraint::in_scalar() const { return reply_->in_scalar(); }
void Constraint::keep_end_of_scalar(int32_t wanted) { reply_->keep_end_of_scalar(wanted); }
void Constraint::accept(int32_t id) { reply_->accept(id); }
size_t Constraint::forced(int32_t* out, size_t limit) { return reply_->forced(out, limit); }

}  // namespace qnn_llama

#include "masks/reply_matcher.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "masks/call_shapes.h"

namespace qnn_llama::schema {
namespace {

using Choice = ReplyRules::ToolChoice;
using Content = ReplyRules::Content;

constexpr int kMaxMarkerSpaces = 16;  // beside a marker

// White space may stand around any marker, so it is no part of one.
std::string trimmed(std::string text) {
  text.erase(std::find_if_not(text.rbegin(), text.rend(), is_space).base(), text.end());
  return {std::find_if_not(text.begin(), text.end(), is_space), text.end()};
}

// `found` is the length of the longest start of `marker` with which the text ends. Adds a byte to
// the text, and returns whether it now ends with all of the marker.
bool search(std::string_view marker, uint16_t& found, char byte) {
  const std::string_view before = marker.substr(0, found++);
  const auto ends_with_start = [&](size_t n) {
    return marker[n] == byte && before.substr(before.size() - n) == marker.substr(0, n);
  };
  while (found > 0 && !ends_with_start(found - 1)) --found;
  return found == marker.size();
}

}  // namespace

char ReplyMatcher::State::usual_space() const {
  if (phase == kOutside) return next == kCallClose && matched == 0 && spaces == 0 ? '\n' : 0;
  if (phase == kCall) return space_in_call();
  return in_json() && json.after_separator() ? ' ' : 0;
}

ReplyMatcher::State ReplyMatcher::start(const ReplyRules& rules) {
  const bool has_tools = !rules.tools.empty(),
             thinks = rules.thinking && !trimmed(rules.thinking->close).empty();
  const bool calls = has_tools && rules.tool_choice != Choice::kNone;
  const bool must_call = calls && rules.tool_choice != Choice::kAuto;
  const bool text = !must_call && rules.content == Content::kFree;
  markers_ = {thinks ? rules.thinking->open : "", has_tools ? rules.tool_format.open : "",
              has_tools ? rules.tool_format.close : "", thinks ? rules.thinking->close : ""};
  for (std::string& marker : markers_) marker = trimmed(marker);
  compile(rules, calls, /*content=*/!must_call && !text);

  calls_.format = rules.tool_format;
  calls_.several = rules.parallel && rules.tool_choice != Choice::kNamed;
  after_call_ = kEnd | (calls_.several && rules.tool_format.parallel ? kCallOpen : 0);
  after_thinking_ = text ? kText | kEnd : last_json_ != kNothing ? kJson : 0;
  // In free text a search finds the marker instead.
  if (calls && !text && !call_open().empty()) after_thinking_ |= kCallOpen;

  State s;
  if (thinks && rules.starts_in_thinking) {
    enter(s, kThinkOpen);
  } else {
    enter_answer(s, markers_[0].empty() ? 0 : kThinkOpen);
  }
  for (const char byte : rules.begun) {
    if (step(s, byte)) continue;
    throw Error(Code::kInvalidArgument, "the reply to be continued fits no schema of the request",
                "begin it as the schema or the tools ask, or leave those out");
  }
  return s;
}

void ReplyMatcher::compile(const ReplyRules& rules, bool calls, bool content) {
  const auto tools = calls ? callable_tools(rules) : std::vector<const ReplyRules::Tool*>();
  const Json any_object = Json::object({{"type", "object"}});
  const Json& schema = rules.content == Content::kSchema ? rules.schema : any_object;
  const ToolFormat& format = rules.tool_format;
  std::string source =
      cat(call_open().empty(), int(format.syntax), Json(format.arguments_key).text());
  if (content) source += cat(Json(rules.schema_owner).text(), rules.strict, schema.text());
  for (const auto* tool : tools) {
    source += cat(",", Json(tool->name).text(), tool->strict, tool->parameters.text());
  }
  if (source == source_) return;

  source_.clear();  // a refused schema leaves nothing to reuse
  schema_ = {};
  calls_ = calls ? add_calls(schema_, tools, format) : CallRules();
  std::vector<Shape> last_shapes;
  if (content) last_shapes = schema_.shapes(schema_.add(schema, "the schema", {rules.strict}));
  if (call_open().empty()) {
    const std::vector<Shape>& bare = schema_.shapes(calls_.marked);
    last_shapes.insert(last_shapes.end(), bare.begin(), bare.end());
  }
  last_json_ = last_shapes.empty() ? kNothing : schema_.add(std::move(last_shapes));
  call_matcher_.emplace(calls_, json_.emplace(schema_));
  source_ = std::move(source);
}

bool ReplyMatcher::step(State& s, uint8_t byte) {
  if (s.phase == kLastJson) return json_->step(s.json, byte);
  if (s.phase == kCall) return step_call(s, byte);
  if (s.tries_call && try_call(s, byte)) return true;
  if (s.phase == kOutside) return step_outside(s, byte);
  step_thinking(s, byte);
  return true;
}

bool ReplyMatcher::step_call(State& s, uint8_t byte) {
  if (!call_matcher_->step(s, byte)) return false;
  if (!s.done()) return true;
  if (!s.unmarked) {
    enter_outside(s, markers_[2].empty() ? after_call_ : +kCallClose);
  } else {
    // Unless this is the model's own format, text may follow, and then it was no call after all.
    enter_outside(s, call_open().empty() && s.is_bare_object() ? kEnd : kText | kEnd);
  }
  return true;
}

// Returns whether the free text has become a call.
bool ReplyMatcher::try_call(State& s, uint8_t byte) {
  CallMatcher::State& call = s;
  CallMatcher::State next = call;
  s.tries_call = call_matcher_->step(next, byte);
  if (!s.tries_call) return false;
  call = next;
  if (s.is_call()) s.phase = kCall, s.tries_call = false;
  return s.is_call();
}

void ReplyMatcher::step_thinking(State& s, uint8_t byte) {
  if (search(think_close(), s.found_close, byte)) return enter_answer(s, 0);
  if (!calls() || call_open().empty() || !search(call_open(), s.found_call, byte)) return;
  call_matcher_->start(s, calls_.format.syntax, calls_.after_free_mark());
  s.tries_call = true, s.unmarked = false, s.found_call = 0;
}

bool ReplyMatcher::step_outside(State& s, uint8_t byte) {
  const uint8_t text = s.next & kText ? kText | kEnd : 0;
  if (text && !call_open().empty() && search(call_open(), s.found_call, byte)) {
    enter(s, kCallOpen);
    return calls() != nullptr;
  }
  if (s.matched == 0 && is_space(byte)) return text || ++s.spaces <= kMaxMarkerSpaces;

  uint8_t matching = 0;
  for (int i = 0; i < 3; ++i) {
    if (!(s.next & 1 << i) || markers_[i][s.matched] != char(byte)) continue;
    if (s.matched + 1 == markers_[i].size()) return enter(s, Next(1 << i)), true;
    matching |= 1 << i;
  }
  if (!matching && s.next & kJson) {
    s.phase = kLastJson;
    json_->start(s.json, last_json_);
    return step(s, byte);
  }
  s.matched = matching ? s.matched + 1 : 0;
  s.next = matching | text;
  return s.next != 0;
}

// Goes on after a whole marker.
void ReplyMatcher::enter(State& s, Next marker) {
  enter_outside(s, after_call_);
  if (marker == kThinkOpen) s.phase = kThinking;
  if (marker != kCallOpen) return;
  s.phase = kCall;
  call_matcher_->start(s, calls_.format.syntax, calls_.marked);
}

void ReplyMatcher::enter_answer(State& s, uint8_t also_next) {
  enter_outside(s, after_thinking_ | also_next);
  if (!calls() || !(after_thinking_ & kText)) return;
  call_matcher_->start(s, CallSyntax::kUnmarked, calls_.unmarked);
  s.tries_call = s.unmarked = true;
}

void ReplyMatcher::enter_outside(State& s, uint8_t next) {
  s.phase = kOutside;
  s.next = next;
  s.spaces = s.matched = s.found_close = s.found_call = 0;
  s.tries_call = s.unmarked = false;
}

bool ReplyMatcher::may_end(const State& s) {
  if (s.phase == kLastJson) return json_->complete(s.json);
  if (s.phase == kThinking) return after_thinking_ & kEnd;
  return s.phase == kOutside && s.next & kEnd;
}

std::string ReplyMatcher::triggers() const {
  std::string bytes;
  if (!call_open().empty()) bytes += call_open().back();
  if (!think_close().empty() && (calls() || !(after_thinking_ & kText))) {
    bytes += think_close().back();
  }
  return bytes;
}

bool ReplyMatcher::is_in_marker(std::string_view text) const {
  const auto holds = [text](const std::string& marker) { return marker.find(text) != marker.npos; };
  return !text.empty() && (std::any_of(markers_.begin(), markers_.end(), holds) ||
                           (calls() && calls_.format.is_in_mark(text)));
}

}  // namespace qnn_llama::schema

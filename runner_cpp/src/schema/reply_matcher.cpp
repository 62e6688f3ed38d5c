#include "schema/reply_matcher.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"

namespace qnn_llama::schema {
namespace {

using Choice = ReplyRules::ToolChoice;
using Content = ReplyRules::Content;

constexpr int kMaxSpaces = 16;  // beside a marker

// White space may stand around any marker, so it is no part of one.
std::string trimmed(std::string text) {
  text.erase(std::find_if_not(text.rbegin(), text.rend(), is_space).base(), text.end());
  return {std::find_if_not(text.begin(), text.end(), is_space), text.end()};
}

// `found` is the length of the longest start of `marker` with which the text ends. Adds a byte to
// the text, and returns whether it now ends with all of the marker.
bool search(std::string_view marker, uint32_t& found, char byte) {
  const std::string_view before = marker.substr(0, found++);
  const auto ends_with_start = [&](size_t n) {
    return marker[n] == byte && before.substr(before.size() - n) == marker.substr(0, n);
  };
  while (found > 0 && !ends_with_start(found - 1)) --found;
  return found == marker.size();
}

std::vector<const ReplyRules::Tool*> callable_tools(const ReplyRules& rules) {
  std::vector<const ReplyRules::Tool*> tools;
  for (const ReplyRules::Tool& tool : rules.tools) {
    if (rules.tool_choice != Choice::kNamed || tool.name == rules.tool_name) tools.push_back(&tool);
  }
  if (!tools.empty()) return tools;
  throw Error(Code::kInvalidArgument,
              cat("tool_choice names '", rules.tool_name, "', which is not among the tools"),
              "name one of the request's tools");
}

Shape call_shape(Schema& schema, const ReplyRules::Tool& tool, const std::string& arguments_key) {
  const Json empty = Json::object({{"additionalProperties", false}});
  const Node name = schema.add({{Shape::kConstant, to_word(tool.name)}});
  const Node arguments =
      schema.add(tool.parameters.is_null() ? empty : tool.parameters,
                 cat("the schema of the tool '", tool.name, "'"), {tool.strict, true});
  if (schema.depth(arguments) == kMaxDepth) {  // the call adds a level
    throw Error(Code::kInvalidArgument,
                cat("the required arguments of the tool '", tool.name, "' nest too deep"),
                cat("nest them less than ", kMaxDepth, " deep"));
  }
  Shape call(Shape::kObject, U"name");
  call.is_call = true;
  call.properties = {{call.text, name, true}, {to_word(arguments_key), arguments, true}};
  if (call.properties[1].name < call.text) std::swap(call.properties[0], call.properties[1]);
  return call;
}

}  // namespace

char ReplyMatcher::State::usual_space() const {
  if (phase == kOutside) return next == kCallClose && matched == 0 && spaces == 0 ? '\n' : 0;
  if (phase == kCall && json.at_start()) return '\n';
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

  const bool several =
      rules.parallel && rules.tool_format.parallel && rules.tool_choice != Choice::kNamed;
  after_call_ = kEnd | (several ? kCallOpen : 0);
  after_thinking_ = (text ? kText | kEnd : 0) | (last_json_ != kNothing ? kJson : 0);
  // In free text a search finds the marker instead.
  if (calls && !text && !call_open().empty()) after_thinking_ |= kCallOpen;

  State s;
  enter_outside(s, after_thinking_ | (markers_[0].empty() ? 0 : kThinkOpen));
  if (thinks && rules.starts_in_thinking) enter(s, kThinkOpen);
  return s;
}

void ReplyMatcher::compile(const ReplyRules& rules, bool calls, bool content) {
  const auto tools = calls ? callable_tools(rules) : std::vector<const ReplyRules::Tool*>();
  const Json any_object = Json::object({{"type", "object"}});
  const Json& schema = rules.content == Content::kSchema ? rules.schema : any_object;
  const std::string& arguments_key = rules.tool_format.arguments_key;
  std::string source = cat(call_open().empty(), Json(arguments_key).text());
  if (content) source += Json(rules.schema_owner).text() + cat(rules.strict) + schema.text();
  for (const auto* tool : tools)
    source += "," + Json(tool->name).text() + cat(tool->strict) + tool->parameters.text();
  if (source == source_) return;

  source_.clear();  // a refused schema leaves nothing to reuse
  schema_ = {};
  std::vector<Shape> call_shapes, last_shapes;
  for (const auto* tool : tools) call_shapes.push_back(call_shape(schema_, *tool, arguments_key));
  if (content) last_shapes = schema_.shapes(schema_.add(schema, "the schema", {rules.strict}));
  if (call_open().empty())
    last_shapes.insert(last_shapes.end(), call_shapes.begin(), call_shapes.end());
  call_ = calls ? schema_.add(std::move(call_shapes)) : kNothing;
  last_json_ = last_shapes.empty() ? kNothing : schema_.add(std::move(last_shapes));
  json_.emplace(schema_);
  source_ = std::move(source);
}

bool ReplyMatcher::step(State& s, uint8_t byte) {
  switch (s.phase) {
    case kLastJson:
      return json_->step(s.json, byte);
    case kCall:
      if (!json_->step(s.json, byte)) return false;
      if (s.json.depth() == 0 && byte == '}')
        enter_outside(s, markers_[2].empty() ? after_call_ : +kCallClose);
      return true;
    case kThinking:
      if (search(think_close(), s.found, byte)) enter_outside(s, after_thinking_);
      return true;
    default:
      return step_outside(s, byte);
  }
}

bool ReplyMatcher::step_outside(State& s, uint8_t byte) {
  const uint8_t text = s.next & kText ? kText | kEnd : 0;
  if (text && !call_open().empty() && search(call_open(), s.found, byte)) {
    enter(s, kCallOpen);
    return call_ != kNothing;
  }
  if (s.matched == 0 && is_space(byte)) return text || ++s.spaces <= kMaxSpaces;

  uint8_t matching = 0;
  for (int i = 0; i < 3; ++i) {
    if (!(s.next & 1 << i) || markers_[i][s.matched] != char(byte)) continue;
    if (s.matched + 1 == markers_[i].size()) return enter(s, Next(1 << i)), true;
    matching |= 1 << i;
  }
  if (!matching && s.next & kJson && (!text || byte == '{')) {
    enter_json(s, kLastJson, last_json_);
    return step(s, byte);
  }
  s.matched = matching ? s.matched + 1 : 0;
  s.next = matching | text;
  return s.next != 0;
}

// Goes on after a whole marker.
void ReplyMatcher::enter(State& s, Next marker) {
  if (marker == kCallOpen) return enter_json(s, kCall, call_);
  enter_outside(s, after_call_);
  if (marker == kThinkOpen) s.phase = kThinking;
}

void ReplyMatcher::enter_json(State& s, Phase phase, Node root) {
  s.phase = phase;
  json_->start(s.json, root);
}

void ReplyMatcher::enter_outside(State& s, uint8_t next) {
  s.phase = kOutside;
  s.next = next;
  s.spaces = s.matched = s.found = 0;
}

bool ReplyMatcher::may_end(const State& s) {
  if (s.phase == kLastJson) return json_->complete(s.json);
  if (s.phase == kThinking) return after_thinking_ & kEnd;
  return s.phase == kOutside && s.next & kEnd;
}

std::string ReplyMatcher::triggers() const {
  std::string bytes;
  if (!call_open().empty()) bytes += call_open().back();
  if (!think_close().empty() && !(after_thinking_ & kText)) bytes += think_close().back();
  if (after_thinking_ & kText && after_thinking_ & kJson) bytes += '{';
  return bytes;
}

bool ReplyMatcher::is_in_marker(std::string_view text) const {
  const auto holds = [text](const std::string& marker) { return marker.find(text) != marker.npos; };
  return !text.empty() && std::any_of(markers_.begin(), markers_.end(), holds);
}

}  // namespace qnn_llama::schema

#include "masks/call_matcher.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/bytes.h"

namespace qnn_llama::schema {
namespace {

constexpr int kMaxSpaces = 16;         // in one place outside of JSON
constexpr int kArgumentsDepth = 2;     // within the call's object
constexpr size_t kLongestScalar = 18;  // that plain text can spell
constexpr std::string_view kValueEnd = "\n</parameter>";

// Python's constants, and JSON's of the same length.
constexpr std::pair<std::string_view, std::string_view> kConstants[] = {
    {"True", "true"}, {"False", "false"}, {"None", "null"}};

bool is_list(CallSyntax syntax) {
  return syntax == CallSyntax::kList || syntax == CallSyntax::kPython;
}

// The start of a Python constant becomes that of JSON's. Other text stays.
std::string_view in_json(std::string_view text) {
  for (const auto& [python, json] : kConstants) {
    if (starts_with(python, text)) return json.substr(0, text.size());
  }
  return text;
}

bool may_be_scalar(std::string_view text) {
  return text.size() <= kLongestScalar &&
         in_json(text).find_first_not_of("0123456789+-.Eaeflnrstu") == text.npos;
}

// Where the text's end may be the start of a closing tag, with or without its line break.
size_t closing_tag_start(std::string_view text) {
  size_t at = 0;
  while (!starts_with(kValueEnd, text.substr(at)) &&
         !starts_with(kValueEnd.substr(1), text.substr(at))) {
    ++at;
  }
  return at;
}

// As it stands in a JSON string.
std::string escaped(std::string_view text) {
  const auto plain = [](uint8_t byte) { return byte >= 0x20 && byte != '"' && byte != '\\'; };
  if (std::all_of(text.begin(), text.end(), plain)) return std::string(text);
  const std::string json = Json(text).text();
  return json.substr(1, json.size() - 2);
}

}  // namespace

char CallMatcher::State::space_in_call() const {
  if (*expected) return 0;
  if (phase == kJson) return json.after_separator() ? ' ' : 0;
  const bool new_line = syntax == CallSyntax::kTags
                            ? phase == kStart || phase == kBeforeKey || phase == kBeforeValue
                            : syntax == CallSyntax::kObject && phase == kStart;
  return new_line && spaces == 0 ? '\n' : 0;
}

void CallMatcher::start(State& s, CallSyntax syntax, Node root) {
  const JsonMatcher::State json = s.json;  // which knows how much of the pools is in use
  s = State();
  s.json = json;
  s.syntax = syntax;
  s.root = root;
}

bool CallMatcher::step(State& s, uint8_t byte) {
  if (s.reads_json()) return json_byte(s, byte);
  if (*s.expected) return char(byte) == *s.expected++;
  const bool between =
      s.phase == kStart || s.phase == kBeforeItem || s.phase == kAfterItem || s.phase == kBeforeKey;
  if (between && is_space(byte)) return ++s.spaces <= kMaxSpaces;
  if (s.phase == kBeforeValue) return begin_value(s, byte);
  s.spaces = 0;
  switch (s.phase) {
    case kStart:
      return start_byte(s, byte);
    case kLanguage:
      if (byte == '_' || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z')) return true;
      return s.phase = kStart, step(s, byte);
    case kBeforeItem:
      if (s.syntax == CallSyntax::kPython && byte == '{') {
        s.syntax = CallSyntax::kList;
        begin_call(s);
      }
      s.phase = s.syntax == CallSyntax::kList ? kJson : kName;
      return step(s, byte);
    case kAfterItem:
      s.phase = kDone;
      return byte == ']' || (byte == ',' && rules_.several && begin_call(s));
    case kName:
      return name_byte(s, byte);
    case kBeforeKey:
      if (s.syntax == CallSyntax::kTags) return s.phase = kTag, byte == '<';
      return byte == ')' ? end_call(s) : begin_key(s) && key_byte(s, byte);
    case kTag:
      s.expected = byte == '/' ? "function>" : "arameter=";
      return byte == '/' ? end_call(s) : byte == 'p' && begin_key(s);
    case kKey:
      return key_byte(s, byte);
    case kLiteral:
      return s.quote ? quoted_byte(s, byte) : literal_byte(s, byte);
    case kPlainText:
      return plain_byte(s, byte);
    default:
      return false;
  }
}

bool CallMatcher::enter_json_string(State& s) {
  const bool starts_text = s.phase == kBeforeValue && !could_feed(s, "{") && !could_feed(s, "[");
  const bool in_text = s.phase == kPlainText || (s.phase == kLiteral && s.quote && !s.escaped) ||
                       (s.phase == kKey && s.syntax == CallSyntax::kTags);
  if (*s.expected || !(starts_text || in_text)) return false;
  if (!s.json.in_string() && !feed(s, "\"")) return false;
  s.phase = kJson;
  return feed_text(s, {s.held, std::exchange(s.held_size, 0)}) && s.json.in_open_string();
}

std::string_view CallMatcher::State::delimiters() const {
  return syntax == CallSyntax::kTags && !quote ? "\"\\>\n\t\r" : "\"\\'\n\t";
}

bool CallMatcher::start_byte(State& s, uint8_t byte) {
  if (s.syntax == CallSyntax::kTags) {
    s.expected = "function=";
    return byte == '<' && begin_call(s);
  }
  if (s.syntax == CallSyntax::kUnmarked) {
    if (byte == '`' && !s.fenced) return s.expected = "``", s.phase = kLanguage, s.fenced = true;
    s.syntax = byte == '[' ? CallSyntax::kPython : CallSyntax::kObject;
  }
  return is_list(s.syntax) ? byte == '[' && begin_call(s) : begin_call(s) && step(s, byte);
}

bool CallMatcher::begin_call(State& s) {
  if (transcript_) {
    if (!transcript_->empty() && transcript_->back().json.rfind('}') == std::string::npos)
      transcript_->pop_back();  // a false start
    transcript_->emplace_back();
  }
  json_.start(s.json, s.root);
  s.has_key = false;
  const bool is_json = s.syntax == CallSyntax::kObject || s.syntax == CallSyntax::kList;
  s.phase = is_list(s.syntax) ? kBeforeItem : is_json ? kJson : kName;
  return is_json || feed(s, R"({"name":")");
}

bool CallMatcher::json_byte(State& s, uint8_t byte) {
  if (!feed(s, bytes_of(byte))) return false;
  if (byte != '}' || s.json.in_string()) return true;
  if (s.syntax == CallSyntax::kNamed && s.json.depth() == 1) feed(s, "}");
  if (s.json.depth() == 0) s.phase = s.syntax == CallSyntax::kList ? kAfterItem : kDone;
  return true;
}

bool CallMatcher::name_byte(State& s, uint8_t byte) {
  const std::string& mark = rules_.format.arguments_key;
  const bool has_mark = s.syntax == CallSyntax::kNamed;
  const char end = has_mark ? mark[0] : s.syntax == CallSyntax::kTags ? '>' : '(';
  if (char(byte) != end || !could_feed(s, "\"")) return feed_text(s, bytes_of(byte));
  if (has_mark) s.expected = mark.c_str() + 1;
  s.phase = has_mark ? kJson : kBeforeKey;
  return feed(s, has_mark ? R"(","arguments":)" : R"(","arguments":{)");
}

bool CallMatcher::begin_key(State& s) {
  s.phase = kKey;
  return feed(s, std::exchange(s.has_key, true) ? ",\"" : "\"");
}

bool CallMatcher::end_call(State& s) {
  s.phase = s.syntax == CallSyntax::kPython ? kAfterItem : kDone;
  return feed(s, "}}");
}

bool CallMatcher::key_byte(State& s, uint8_t byte) {
  const char end = s.syntax == CallSyntax::kTags ? '>' : '=';
  if (byte != end || !could_feed(s, "\"")) return feed_text(s, bytes_of(byte));
  s.phase = s.syntax == CallSyntax::kTags ? kBeforeValue : kLiteral;
  return feed(s, "\":");
}

// Between tags a string has no quotes. So a value is plain text wherever the schema takes a string,
// unless it opens a list or an object that the schema takes too.
bool CallMatcher::begin_value(State& s, uint8_t byte) {
  if (byte == '\n' && s.spaces == 0) return ++s.spaces;
  const bool opens = (byte == '{' || byte == '[') && could_feed(s, bytes_of(byte));
  s.phase = !opens && could_feed(s, "\"") ? kPlainText : kLiteral;
  return step(s, byte);
}

bool CallMatcher::literal_byte(State& s, uint8_t byte) {
  if (s.json.depth() == kArgumentsDepth) {
    const bool has_tags = s.syntax == CallSyntax::kTags;
    if (has_tags ? byte == '<' : byte == ',' || byte == ')') {
      if (has_tags) s.expected = "/parameter>";
      s.phase = kBeforeKey;
      return is_whole_value(s, "") && (byte != ')' || end_call(s));
    }
    if (byte == ',' || byte == '}') return false;
  }
  if (byte == '(' || byte == ')') return feed(s, byte == '(' ? "[" : "]");  // a tuple
  if (byte == '"' || byte == '\'') return s.quote = byte, feed(s, "\"");
  for (const auto& [python, json] : kConstants) {
    if (char(byte) != python[0]) continue;
    s.expected = python.data() + 1;
    return feed(s, json);
  }
  return feed(s, bytes_of(byte));
}

// A backslash waits for the next byte, since JSON does not escape a single quote.
bool CallMatcher::quoted_byte(State& s, uint8_t byte) {
  if (std::exchange(s.escaped, false)) {
    return (byte == '\'' || feed(s, "\\")) && feed(s, bytes_of(byte));
  }
  if (byte == '\\') return s.escaped = true, could_feed(s, "\\");
  if (byte != s.quote) return feed_text(s, bytes_of(byte));
  s.quote = 0;
  return feed(s, "\"");
}

// The string is opened only once the text can be no number or constant that the schema takes.
bool CallMatcher::plain_byte(State& s, uint8_t byte) {
  s.held[s.held_size++] = byte;
  const std::string_view held(s.held, s.held_size);
  const std::string_view text = held.substr(0, closing_tag_start(held));
  const std::string_view tag = held.substr(text.size());
  const bool closes = !tag.empty() && tag.back() == '>';
  if (closes) s.phase = kBeforeKey, s.held_size = 0;

  if (!s.json.in_string()) {
    const std::string_view scalar = in_json(text);
    if (may_be_scalar(text) && (tag.empty() ? could_feed(s, scalar) : is_whole_value(s, scalar))) {
      return !closes || feed(s, scalar);
    }
    feed(s, "\"");
  }
  if (!feed_text(s, text)) return false;
  if (closes) return feed(s, "\"");
  if (!tag.empty() && !could_feed(s, "\"") && !could_feed(s, escaped(tag))) return false;
  std::memmove(s.held, tag.data(), s.held_size = tag.size());
  return true;
}

// Whether an argument's value would be whole after `json`.
bool CallMatcher::is_whole_value(State s, std::string_view json) {
  return json_.step_over(s.json, json) && (could_feed(s, ",") || could_feed(s, "}"));
}

bool CallMatcher::feed(State& s, std::string_view json) {
  for (const char byte : json) {
    const int depth = s.json.depth();
    const bool counts = s.json.in_string() || !is_space(byte);
    if (!json_.step(s.json, byte)) return false;
    s.has_arguments |= s.json.depth() >= kArgumentsDepth;
    if (transcript_ && counts) transcribe(byte, depth, s.json.depth());
  }
  return true;
}

void CallMatcher::transcribe(char byte, int depth_before, int depth) {
  CallText& call = transcript_->back();
  call.json += byte;
  if (std::max(depth_before, depth) >= kArgumentsDepth) call.arguments += byte;
  call.whole |= depth_before >= kArgumentsDepth && depth < kArgumentsDepth;
  const bool begins = depth_before < kArgumentsDepth && depth == kArgumentsDepth;
  if (call.name || !(begins || (depth == 0 && byte == '}'))) return;
  const Json so_far = Json::parse(begins ? call.json + "}}" : call.json);
  if (const Json* name = so_far.find("name")) call.name = name->string();
}

bool CallMatcher::feed_text(State& s, std::string_view text) { return feed(s, escaped(text)); }

bool CallMatcher::could_feed(const State& s, std::string_view json) {
  JsonMatcher::State state = s.json;
  return json_.step_over(state, json);
}

}  // namespace qnn_llama::schema

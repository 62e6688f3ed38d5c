#include "openai/splitter.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"

namespace qnn_llama {
namespace {

constexpr size_t npos = std::string_view::npos;
constexpr char kSpace[] = " \t\r\n";

size_t text_start(std::string_view text) {
  return std::min(text.find_first_not_of(kSpace), text.size());
}

// Where the white space before `end` starts.
size_t text_end(std::string_view text, size_t end) {
  return text.substr(0, end).find_last_not_of(kSpace) + 1;
}

}  // namespace

ReplySplitter::ReplySplitter(Marks marks, Sink& sink)
    : marks_(std::move(marks)),
      sink_(sink),
      state_(!marks_.thinking       ? State::kContent
             : marks_.thinking_open ? State::kReasoning
                                    : State::kStart),
      trim_(in_reasoning()) {}

void ReplySplitter::push(std::string_view text) {
  held_ += text;
  while (state_ == State::kStart       ? read_start()
         : state_ == State::kReasoning ? read_reasoning()
         : state_ == State::kContent   ? read_content()
                                       : read_call()) {
  }
}

void ReplySplitter::finish() {
  finished_ = true;
  push("");
}

bool ReplySplitter::is_in_mark(std::string_view token) const {
  const auto holds = [&](const auto* format) {
    return format && (format->open.find(token) != npos || format->close.find(token) != npos);
  };
  return holds(marks_.thinking) || holds(marks_.tools);
}

// Reasoning can only start a reply.
bool ReplySplitter::read_start() {
  const std::string& open = marks_.thinking->open;
  const size_t start = text_start(held_);
  const std::string_view text = std::string_view(held_).substr(start);
  if (starts_with(text, open)) {
    held_.erase(0, start + open.size());
    state_ = State::kReasoning;
    trim_ = true;
  } else if (finished_ || !starts_with(open, text)) {
    state_ = State::kContent;
  }
  return state_ != State::kStart;
}

bool ReplySplitter::read_reasoning() {
  const std::string& close = marks_.thinking->close;
  const size_t mark = held_.find(close);
  const size_t size = mark == npos ? certain_before(close) : text_end(held_, mark);
  if (const std::string text = take(size); !text.empty()) sink_.add_reasoning(text);
  if (mark == npos) return false;
  held_.erase(0, mark - size + close.size());
  state_ = State::kContent;
  trim_ = true;
  return true;
}

bool ReplySplitter::read_content() {
  const ToolFormat* tools = marks_.tools;
  if (!tools || (has_content_ && (tools->open.empty() || marks_.content_is_json))) {
    pass_content(held_.size());
    return false;
  }
  const size_t start = text_start(held_);
  if (start == held_.size() && (!finished_ || has_call_)) return false;
  // With no mark of its own, a call is a reply that starts with a brace.
  const size_t mark = !tools->open.empty()  ? held_.find(tools->open)
                      : held_[start] == '{' ? start
                                            : npos;
  if (mark == npos) {
    pass_content(tools->open.empty() ? held_.size() : certain_before(tools->open));
    return false;
  }
  // The mark and the white space before it stay, in case this is no call after all.
  const size_t size = text_end(held_, mark);
  pass_content(size);
  body_ = searched_ = mark - size + tools->open.size();
  in_string_ = false;
  state_ = State::kCall;
  return true;
}

// The end of the reply closes a call too, since models often leave out the last mark.
bool ReplySplitter::read_call() {
  const size_t mark = find_close();
  if (mark == npos && !finished_) return false;
  const size_t end = mark == npos ? held_.size() : mark + marks_.tools->close.size();
  if (pass_call(std::string_view(held_).substr(body_, std::min(mark, end) - body_))) {
    held_.erase(0, end);
    has_call_ = true;
    trim_ = !has_content_;
  } else {
    pass_content(end);
  }
  state_ = State::kContent;
  return true;
}

// How much of the held text can be neither the start of `mark` nor white space before it.
size_t ReplySplitter::certain_before(std::string_view mark) const {
  if (finished_) return held_.size();
  size_t at = held_.size() - std::min(held_.size(), mark.size());
  while (!starts_with(mark, std::string_view(held_).substr(at))) ++at;
  return text_end(held_, at);
}

// The closing mark counts only outside the JSON's strings, since an argument may quote it.
size_t ReplySplitter::find_close() {
  const std::string& close = marks_.tools->close;
  if (close.empty()) return npos;
  for (; searched_ < held_.size(); ++searched_) {
    const std::string_view rest = std::string_view(held_).substr(searched_);
    if (in_string_) {
      in_string_ = rest[0] != '"';
      searched_ += rest[0] == '\\';
    } else if (starts_with(rest, close)) {
      return searched_;
    } else if (starts_with(close, rest)) {
      break;
    } else {
      in_string_ = rest[0] == '"';
    }
  }
  return npos;
}

bool ReplySplitter::pass_call(std::string_view json) {
  std::string name, arguments;
  try {
    Json call = Json::parse(json);
    const std::vector<Json>& members = call.members();
    if (marks_.content_is_json && (members.size() != 2 || members[0].key() != "name")) return false;
    call.erase("type");  // Llama 3 may add "type": "function"
    const Json& given = call[marks_.tools->arguments_key];
    if (members.size() != 2 || !given.is_object()) return false;
    name = call["name"].string();
    arguments = given.text();
  } catch (const Error&) {
    return false;
  }
  const std::vector<std::string>& names = marks_.tool_names;
  if (std::find(names.begin(), names.end(), name) == names.end()) return false;
  sink_.add_call(name, arguments);
  return true;
}

std::string ReplySplitter::take(size_t size) {
  std::string text = held_.substr(0, size);
  held_.erase(0, size);
  if (trim_) text.erase(0, text_start(text));
  trim_ &= text.empty();
  return text;
}

void ReplySplitter::pass_content(size_t size) {
  const std::string text = take(size);
  if (text.empty()) return;
  has_content_ = true;
  sink_.add_content(text);
}

}  // namespace qnn_llama

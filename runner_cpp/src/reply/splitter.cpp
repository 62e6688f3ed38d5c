#include "reply/splitter.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "reply/unmarked_calls.h"

namespace qnn_llama {
namespace {

constexpr size_t npos = std::string_view::npos;
constexpr char kSpace[] = " \t\r\n";
constexpr std::string_view kFence = "```";

size_t text_start(std::string_view text) {
  return std::min(text.find_first_not_of(kSpace), text.size());
}

// Where the white space before `end` starts.
size_t text_end(std::string_view text, size_t end) {
  return text.substr(0, end).find_last_not_of(kSpace) + 1;
}

}  // namespace

ReplySplitter::ReplySplitter(const Form& form, Sink& sink)
    : form_(form),
      call_open_(form.calls ? form.calls->format.open : ""),
      sink_(sink),
      part_(form.content_open    ? Part::kContent
            : !form.thinking     ? Part::kAnswerStart
            : form.thinking_open ? Part::kReasoning
                                 : Part::kStart),
      trim_(in_reasoning() && !form.continues),
      has_content_(form.content_open) {
  if (form.calls) matcher_.emplace(*form.calls, json_.emplace(*form.calls->schema), &calls_);
}

void ReplySplitter::push(std::string_view text) {
  held_ += text;
  while (in_call() ? read_call() : read_part()) continue;
}

void ReplySplitter::finish() {
  finished_ = true;
  push("");
}

bool ReplySplitter::awaits_answer() const {
  return has_thought_ && part_ == Part::kAnswerStart && text_start(held_) == held_.size();
}

bool ReplySplitter::is_in_mark(std::string_view token) const {
  const ThinkingFormat* marks = form_.thinking;
  return (marks && (marks->open.find(token) != npos || marks->close.find(token) != npos)) ||
         (form_.calls && form_.calls->format.is_in_mark(token));
}

bool ReplySplitter::read_part() {
  switch (part_) {
    case Part::kStart:
      return read_start();
    case Part::kReasoning:
      return read_reasoning();
    case Part::kAnswerStart:
      return read_answer_start();
    case Part::kUnmarked:
      return read_unmarked();
    case Part::kAfterCall:
      return read_after_call();
    default:
      return read_content();
  }
}

// Reasoning can only start a reply.
bool ReplySplitter::read_start() {
  const std::string& open = form_.thinking->open;
  const size_t start = text_start(held_);
  const std::string_view text = std::string_view(held_).substr(start);
  if (starts_with(text, open)) {
    held_.erase(0, start + open.size());
    part_ = Part::kReasoning;
    trim_ = true;
  } else if (finished_ || !starts_with(open, text)) {
    part_ = Part::kAnswerStart;
  }
  return part_ != Part::kStart;
}

// A call's mark ends the reasoning too, if a call does follow it.
bool ReplySplitter::read_reasoning() {
  const std::string& close = form_.thinking->close;
  const size_t closed = held_.find(close);
  const size_t called = call_open_.empty() ? npos : held_.find(call_open_);
  const size_t mark = std::min(closed, called);
  if (mark == npos) {
    pass_text(std::min(certain_before(close), certain_before(call_open_)));
    return false;
  }
  const size_t size = text_end(held_, mark);
  pass_text(size);
  if (mark != closed) {
    attempt(mark - size + call_open_.size(), form_.calls->format.syntax,
            form_.calls->after_free_mark());
    return true;
  }
  held_.erase(0, mark - size + close.size());
  part_ = Part::kAnswerStart;
  has_thought_ = trim_ = true;
  return true;
}

bool ReplySplitter::read_answer_start() {
  const size_t start = text_start(held_);
  const std::string_view text = std::string_view(held_).substr(start);
  const bool is_marked = !call_open_.empty() && starts_with(text, call_open_);
  if (!is_marked && starts_with(call_open_, text) && !finished_) return false;
  if (form_.calls && call_open_.empty() && !std::exchange(tried_bare_call_, true)) {
    attempt(start, CallSyntax::kObject, form_.calls->marked);
  } else if (form_.calls && !form_.content_is_json && !is_marked) {
    part_ = Part::kUnmarked;
    attempt(start, CallSyntax::kUnmarked, form_.calls->loose);
  } else {
    part_ = Part::kContent;
  }
  return true;
}

// Calls that lack their marks count only if they are the whole answer, so they wait for its end.
bool ReplySplitter::read_unmarked() {
  Attempt& call = *call_;
  bool fits = true;
  for (; fits && call.read < held_.size(); ++call.read) {
    if (!call.state.done()) {
      fits = matcher_->step(call.state, held_[call.read]);
      call.in_fence |= call.state.is_fenced();
      continue;
    }
    const std::string_view rest = std::string_view(held_).substr(call.read);
    if (schema::is_space(rest[0]) || rest[0] == ';') continue;
    const std::string_view close = call.in_fence ? kFence : form_.calls->format.close;
    if (!close.empty() && starts_with(rest, close)) {
      call.read += close.size() - 1;
      call.in_fence = false;
    } else if (starts_with(close, rest) && !finished_) {
      return false;
    } else {
      matcher_->start(call.state, CallSyntax::kUnmarked, form_.calls->loose);
      fits = form_.calls->several && matcher_->step(call.state, rest[0]);
    }
  }
  if (fits && !finished_) return false;
  fits = fits && call.state.done();
  for (size_t i = 0; fits && i < calls_.size(); ++i) {
    const auto checked = read_unmarked_call(calls_[i].json, *form_.calls);
    fits = checked.has_value();
    if (fits) calls_[i] = *checked;
  }
  if (fits) {
    pass_calls();
    held_.clear();
  }
  call_.reset();
  part_ = Part::kContent;
  return true;
}

bool ReplySplitter::read_content() {
  if (call_open_.empty() || (has_content_ && form_.content_is_json)) {
    pass_text(held_.size());
    return false;
  }
  if (text_start(held_) == held_.size() && (!finished_ || has_call_)) return false;
  const size_t mark = held_.find(call_open_);
  if (form_.content_is_json && mark != npos && mark != text_start(held_)) {
    pass_text(held_.size());
    return false;
  }
  if (mark == npos) {
    pass_text(certain_before(call_open_));
    return false;
  }
  // The mark and the white space before it stay, in case this is no call after all.
  const size_t size = text_end(held_, mark);
  pass_text(size);
  attempt(mark - size + call_open_.size(), form_.calls->format.syntax, form_.calls->marked);
  return true;
}

bool ReplySplitter::read_call() {
  Attempt& call = *call_;
  bool fits = true;
  while (fits && call.read < held_.size() && !call.state.done()) {
    const size_t count = calls_.size();
    fits = matcher_->step(call.state, held_[call.read]);
    if (count > 0 && calls_.size() > count) {  // a list goes on
      held_.erase(0, call.read + 1);
      call.mark_end = call.read = 0;
    } else {
      call.read += fits;
    }
  }
  pass_calls();
  if (call.begun > 0 || (fits && call.state.is_call())) part_ = Part::kContent;
  if (fits && !finished_ && !call.state.done()) return false;
  if (!calls_.empty() && call.begun == calls_.size()) {
    held_.erase(0, call.read);
    part_ = Part::kAfterCall;
    trim_ = !has_content_;
  } else if (part_ != Part::kAnswerStart) {
    pass_text(call.mark_end);  // and what follows the mark is read again
  }
  call_.reset();
  return true;
}

// The end of the reply closes a call too, since models often leave out the last mark.
bool ReplySplitter::read_after_call() {
  const std::string& close = form_.calls->format.close;
  const size_t start = text_start(held_);
  const std::string_view text = std::string_view(held_).substr(start);
  if (starts_with(close, text) && text != close && !finished_) return false;
  if (starts_with(text, close) || starts_with(close, text)) held_.erase(0, start + close.size());
  part_ = Part::kContent;
  return true;
}

void ReplySplitter::attempt(size_t mark_end, CallSyntax syntax, schema::Node root) {
  calls_.clear();
  matcher_->start(call_.emplace(Attempt{mark_end, mark_end}).state, syntax, root);
}

// Gives the sink what it lacks of the attempt's calls.
void ReplySplitter::pass_calls() {
  Attempt& call = *call_;
  for (size_t i = std::max<size_t>(call.begun, 1) - 1; i < calls_.size(); ++i) {
    const std::string& arguments = calls_[i].arguments;
    if (!calls_[i].name || arguments.empty() || !(calls_[i].whole || form_.streams_calls)) return;
    if (i == call.begun) {
      sink_.begin_call(*calls_[i].name);
      ++call.begun, call.sent = 0;
      has_call_ = true;
    }
    if (call.sent < arguments.size()) sink_.add_arguments(arguments.substr(call.sent));
    call.sent = arguments.size();
  }
}

// How much of the held text can be neither the start of `mark` nor white space before it.
size_t ReplySplitter::certain_before(std::string_view mark) const {
  if (finished_) return held_.size();
  size_t at = held_.size() - std::min(held_.size(), mark.size());
  while (!starts_with(mark, std::string_view(held_).substr(at))) ++at;
  return text_end(held_, at);
}

// Passes on the first `size` bytes, as reasoning or as content.
void ReplySplitter::pass_text(size_t size) {
  std::string text = held_.substr(0, size);
  held_.erase(0, size);
  if (trim_) text.erase(0, text_start(text));
  if (text.empty()) return;
  trim_ = false;
  has_content_ |= !in_reasoning();
  in_reasoning() ? sink_.add_reasoning(text) : sink_.add_content(text);
}

}  // namespace qnn_llama

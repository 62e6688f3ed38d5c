#include "generate/reply_text.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"

namespace qnn_llama {

void ReplyText::start(const char* const* stops, size_t count) {
  stops_.clear();
  for (size_t i = 0; i < count; ++i) {
    const char* stop = stops ? stops[i] : nullptr;
    if (!stop || !*stop || (*stop & 0xC0) == 0x80) {
      throw Error(Code::kInvalidArgument, "a stop string is empty or starts inside a character",
                  "give UTF-8 text");
    }
    stops_.emplace_back(stop);
  }
  text_.clear();
  released_ = 0;
  stopped_ = false;
}

std::string_view ReplyText::append(std::string_view piece) {
  if (stopped_) return {};
  text_ += piece;
  size_t end = text_.size();
  for (const std::string_view stop : stops_) end = std::min(end, text_.find(stop, released_));
  if (end < text_.size()) {
    stopped_ = true;
    text_.resize(end);
    return release(end);
  }
  end = released_;
  while (end < text_.size() && !may_become_stop(std::string_view(text_).substr(end))) ++end;
  return release(end);
}

bool ReplyText::may_become_stop(std::string_view tail) const {
  return std::any_of(stops_.begin(), stops_.end(),
                     [&](std::string_view stop) { return starts_with(stop, tail); });
}

std::string_view ReplyText::release(size_t end) {
  const std::string_view piece(text_.data() + released_, end - released_);
  released_ = end;
  return piece;
}

}  // namespace qnn_llama

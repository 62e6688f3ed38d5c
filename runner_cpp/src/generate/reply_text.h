// The text of a reply as it grows, cut at the first stop string.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace qnn_llama {

class ReplyText {
 public:
  // Allocates nothing more while a reply stays within `capacity` bytes.
  explicit ReplyText(size_t capacity) { text_.reserve(capacity); }

  // Throws Error for a stop string that cannot start a text. The strings must outlive the reply.
  void start(const char* const* stops, size_t count);

  // Adds whole characters. Returns the text that is now certain, which excludes an end that may yet
  // grow into a stop string.
  std::string_view append(std::string_view piece);
  // Returns what was held back.
  std::string_view finish() { return release(text_.size()); }

  bool stopped() const { return stopped_; }
  const std::string& text() const { return text_; }

 private:
  std::string_view release(size_t end);
  bool may_become_stop(std::string_view tail) const;

  std::vector<std::string_view> stops_;
  std::string text_;
  size_t released_ = 0;
  bool stopped_ = false;
};

}  // namespace qnn_llama

// Reading, writing and repairing UTF-8.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace qnn_llama::utf8 {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";  // U+FFFD
inline constexpr uint32_t kCodePoints = 0x110000;

inline bool is_scalar(uint32_t c) { return c < 0xD800 || (c >= 0xE000 && c < kCodePoints); }
inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// The number of characters that start in `text`.
inline size_t length(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

// Reads the character at `at` in valid text, and moves `at` past it.
inline uint32_t next(std::string_view text, size_t& at) {
  const uint32_t lead = static_cast<uint8_t>(text[at++]);
  if (lead < 0x80) return lead;
  int rest = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
  uint32_t c = lead & (0x3F >> rest);
  for (; rest > 0; --rest) c = c << 6 | (text[at++] & 0x3F);
  return c;
}

// Reads the character before `at` in valid text, and moves `at` to its start.
inline uint32_t previous(std::string_view text, size_t& at) {
  while (is_continuation(text[--at])) continue;
  size_t copy = at;
  return next(text, copy);
}

void append(uint32_t c, std::string& out);

// Appends `bytes` with U+FFFD for each broken sequence, as Python and Rust do. A last character
// that more bytes could complete is left out, and the number of its bytes is returned.
size_t append_repaired(std::string_view bytes, std::string& out);

// The same for a whole text.
std::string repaired(std::string_view bytes);

}  // namespace qnn_llama::utf8

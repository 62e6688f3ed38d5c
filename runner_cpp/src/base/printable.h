// Messages quote file names and strings from files, which must not steer a terminal.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/utf8.h"

namespace qnn_llama {

// The control characters of ASCII and Latin-1, and those that break or reorder a line.
inline bool is_control(uint32_t c) {
  return c < 0x20 || (c >= 0x7F && c < 0xA0) || (c >= 0x2028 && c <= 0x202E) ||
         (c >= 0x2066 && c <= 0x2069);
}

// Valid UTF-8 with each control character as an escape, such as \x1b. A line break stays only
// before an indent, which is how a message goes on to its fix or to QNN's log.
inline std::string printable(std::string_view message) {
  const std::string text = utf8::repaired(message);
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const uint32_t c = utf8::next(text, at);
    if (is_control(c) && !starts_with(std::string_view(text).substr(start), "\n  ")) {
      char escape[16];
      std::snprintf(escape, sizeof escape, c < 0x100 ? "\\x%02x" : "\\u%04x", c);
      result += escape;
    } else {
      result.append(text, start, at - start);
    }
  }
  return result;
}

}  // namespace qnn_llama

#include "base/utf8.h"

namespace qnn_llama::utf8 {
namespace {

// The size of the character that `lead` starts, or 0 if it starts none.
size_t size_after(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  return lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

// The second byte is what rules out overlong forms, surrogates and values past U+10FFFF.
bool may_follow(uint8_t lead, uint8_t second) {
  const uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  return second >= low && second <= high;
}

}  // namespace

void append(uint32_t c, std::string& out) {
  static constexpr uint8_t kLeads[] = {0x00, 0xC0, 0xE0, 0xF0};
  int rest = c < 0x80 ? 0 : c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
  out += static_cast<char>(kLeads[rest] | c >> 6 * rest);
  while (rest-- > 0) out += static_cast<char>(0x80 | (c >> 6 * rest & 0x3F));
}

size_t append_repaired(std::string_view bytes, std::string& out) {
  size_t copied = 0;
  for (size_t at = 0; at < bytes.size();) {
    const size_t size = size_after(bytes[at]);
    size_t good = 1;
    while (good < size && at + good < bytes.size() &&
           (good == 1 ? may_follow(bytes[at], bytes[at + 1]) : is_continuation(bytes[at + good]))) {
      ++good;
    }
    if (good != size) {
      out += bytes.substr(copied, at - copied);
      if (size != 0 && at + good == bytes.size()) return good;
      out += kReplacement;
      copied = at + good;
    }
    at += good;
  }
  out += bytes.substr(copied);
  return 0;
}

std::string repaired(std::string_view bytes) {
  std::string text;
  if (append_repaired(bytes, text) != 0) text += kReplacement;
  return text;
}

}  // namespace qnn_llama::utf8

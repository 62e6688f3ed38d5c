// A tiny tokenizer and chat format that use every table and every rule, for tests without Python.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tokenizer/tables.h"

namespace qnn_llama::sample {

template <typename T = int32_t>
std::string raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Ids below 256 are the bytes.
enum Id : int32_t { kAb = 256, kAba, kEAcute, kSpace, kEnd, kThink };

// The arrays of the section, in order.
inline std::vector<std::string> arrays(int32_t options, const std::vector<SplitStep>& steps) {
  std::string bytes;
  std::vector<int32_t> offsets = {0}, byte_ids;
  for (int byte = 0; byte < 256; ++byte) {
    bytes += static_cast<char>(byte);
    offsets.push_back(bytes.size());
    byte_ids.push_back(byte);
  }
  for (const char* token : {"ab", "aba", "é", " ", "<end>", "<think>"}) {
    offsets.push_back((bytes += token).size());
  }
  std::string flags(offsets.size() - 1, 2);
  flags[kEnd] = 1;

  std::vector<uint16_t> block_of(0x1100, 1), properties(3 * 256, 0);
  block_of[0] = 0;
  block_of[3] = 2;
  for (char c = 'a'; c <= 'z'; ++c) properties[c] = Unicode::kLetter | Unicode::kWord;
  for (char c = '0'; c <= '9'; ++c) properties[c] = Unicode::kNumber | Unicode::kDigit;
  for (char c : {' ', '\n', '\r'}) properties[c] = Unicode::kSpace;
  properties[0xE9] = Unicode::kLetter;
  properties[2 * 256 + 0x01] = Unicode::kUnstable | 2 << 8;  // the acute accent
  properties[2 * 256 + 0x23] = Unicode::kUnstable | 1 << 8;  // the dot below

  return {raw({options, kNoId}),
          raw(steps),
          raw(offsets),
          bytes,
          flags,
          raw(byte_ids),
          raw({'a', 'a', 'b', 'b', 0x2581, kSpace}),
          raw({kAb, 'a', kAba, 'a', 'b', kAb, 0xC3, 0xA9, kEAcute}),
          raw({kEnd, 0, 0, 5, kThink, 2 | 4 | 8, 5, 12}),
          "<end><think>",
          raw(block_of),
          raw(properties),
          raw({0xE9, 'e', 0xE9, 0x301}),
          raw({'e', 0x301, 0xE9})};
}

inline std::string section(const std::vector<std::string>& arrays) {
  std::string bytes = "QTK1";
  for (const std::string& array : arrays) {
    bytes += raw<uint32_t>({static_cast<uint32_t>(array.size())}) + array;
    bytes.resize((bytes.size() + 3) / 4 * 4);
  }
  return bytes;
}

inline constexpr const char* kChat = R"({"reserved_ids": [261], "default": {
  "skip_empty_system": true,
  "turns": {
    "system": {"before": "%d %b %Y: ", "strip_left": "", "strip_right": "", "strip_before": false},
    "user_after_system": {"before": "\n\n", "strip_left": "", "strip_right": " \né",
                          "strip_before": true},
    "first_user": {"before": "", "strip_left": " ", "strip_right": " ", "strip_before": false},
    "user": {"before": "<end>", "strip_left": "é", "strip_right": " ", "strip_before": false},
    "assistant": {"before": "<end>", "strip_left": "", "strip_right": "", "strip_before": false,
                  "reasoning": {"open": "<think>", "close": "</think>", "strip": "\n"}},
    "last_assistant": {"before": "<think>", "strip_left": "", "strip_right": "\n",
                       "strip_before": true, "reasoning": {"open": "<think>", "close": "</think>",
                                                           "strip": "\n", "between": "100%%\n"}}},
  "ends": {"user_prompt": "<end>", "user": "", "assistant": "<end>"}}})";

// kChat has the layouts of format 1, and this a template.
inline constexpr const char* kTemplateChat = R"({"reserved_ids": [261], "system": true,
  "tokens": {"eos_token": "<end>"}, "printable": [32, 127], "thinking_switch": false,
  "thinking": {"open": "<think>", "close": "</think>"}, "tool_template": ["name", "tools"],
  "tools": {"open": "<call>", "close": "</call>", "arguments_key": "arguments", "parallel": true},
  "template": ["for", ["name", "m"], ["name", "messages"], true,
    ["do", ["name", "m"], ["attribute", ["name", "m"], "content"], ["name", "eos_token"]], ""]})";

}  // namespace qnn_llama::sample

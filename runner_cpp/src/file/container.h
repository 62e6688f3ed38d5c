// The trailer of a .pte: footer, checksum and manifest text. See llm/artifact/README.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace qnn_llama {

struct Container {
  std::string_view body;      // the program and the sections
  std::string_view manifest;  // JSON
  uint64_t identity;          // the checksum that the footer states
};

// Throws an Error that says what else the file is, if it is not a sound one of ours.
Container open_container(std::string_view file, const std::string& name, bool verify_checksum);

// The error for a model file whose content is wrong.
[[noreturn]] void throw_damaged(const std::string& name, const std::string& why);

}  // namespace qnn_llama

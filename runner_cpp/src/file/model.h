// All of a .pte but its graphs. Needs neither ExecuTorch nor QNN.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/bytes.h"
#include "base/os.h"
#include "file/container.h"
#include "file/manifest.h"
#include "prompt/chat.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

struct Model {
  Model(const std::string& path, bool verify_checksum);
  Model(const FilePart& part, bool verify_checksum);

  const std::string path;  // for a part of a file, only a name for messages
  const MappedFile file;
  const Container container;
  Manifest manifest;
  std::unique_ptr<const Tokenizer> tokenizer;
  std::optional<ChatFormat> chat;  // none for a base model

 private:
  void parse();

  std::optional<AlignedBytes> tokenizer_tables_;
};

}  // namespace qnn_llama

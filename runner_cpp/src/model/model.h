// All of a .pte but its graphs. Needs neither ExecuTorch nor QNN.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/file.h"
#include "model/container.h"
#include "model/manifest.h"
#include "text/chat.h"
#include "text/tokenizer.h"

namespace qnn_llama {

struct Model {
  Model(const std::string& path, bool verify_checksum);

  const std::string path;
  const MappedFile file;
  const Container container;
  Manifest manifest;
  std::unique_ptr<const Tokenizer> tokenizer;
  std::optional<ChatFormat> chat;  // none for a base model
};

}  // namespace qnn_llama

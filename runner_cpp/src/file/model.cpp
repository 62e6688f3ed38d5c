#include "file/model.h"

#include "base/error.h"

namespace qnn_llama {

Model::Model(const std::string& path, bool verify_checksum)
    : path(path), file(path), container(open_container(file.bytes(), path, verify_checksum)) {
  parse();
}

Model::Model(const FilePart& part, bool verify_checksum)
    : path(part.name()),
      file(part),
      container(open_container(file.bytes(), path, verify_checksum)) {
  parse();
}

void Model::parse() {
  file.release_pages();  // the checksum touched them all
  try {
    manifest = Manifest::parse(container.manifest, container.body);
    const std::string_view tables = tokenizer_tables_.emplace(manifest.section("tokenizer")).view();
    tokenizer = std::make_unique<Tokenizer>(tables.data(), tables.size());
    if (manifest.chat) chat.emplace(*manifest.chat);
  } catch (const Error& error) {
    if (error.code() != Code::kBadFile) throw;
    throw_damaged(path, error.cause());
  }
}

}  // namespace qnn_llama

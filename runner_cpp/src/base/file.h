// Reading a file without a copy, and writing one whole or not at all. Failures are Code::kIo.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace qnn_llama {

class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  int descriptor() const { return descriptor_; }

  // Takes the pages read so far out of the process's memory. They come back when touched.
  void release_pages() const;

 private:
  int descriptor_;
  std::string_view bytes_;
};

// Writes beside `path`, and replaces it on commit(). Without that, nothing is left behind.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void rewind();
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::string path_;
  std::string temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace qnn_llama

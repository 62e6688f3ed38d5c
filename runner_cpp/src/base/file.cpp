#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "base/error.h"

namespace qnn_llama {

MappedFile::MappedFile(const std::string& path)
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  const auto fail = [&](const std::string& why) {
    if (descriptor_ >= 0) close(descriptor_);
    throw Error(Code::kIo, cat("cannot read ", path, ": ", why), "check the path");
  };
  struct stat status;
  if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) fail(std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
  if (status.st_size == 0) return;
  const void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (data == MAP_FAILED) fail(std::strerror(errno));
  bytes_ = {static_cast<const char*>(data), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
  close(descriptor_);
}

void MappedFile::release_pages() const {
  if (!bytes_.empty()) madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

AtomicFile::AtomicFile(std::string path)
    : path_(std::move(path)), temporary_(cat(path_, ".", std::random_device()(), ".part")) {
  struct stat status;
  if (stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    throw Error(Code::kIo, cat("cannot write ", path_, ": it is not a regular file"),
                "give the name of a file");
  }
  file_ = std::fopen(temporary_.c_str(), "wbxe");
  if (!file_) fail();
}

AtomicFile::~AtomicFile() {
  std::fclose(file_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) fail();
}

void AtomicFile::rewind() {
  if (std::fseek(file_, 0, SEEK_SET) != 0) fail();
}

void AtomicFile::commit() {
  if (std::fflush(file_) != 0 || fsync(fileno(file_)) != 0) fail();
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  temporary_.clear();
}

void AtomicFile::fail() const {
  throw Error(Code::kIo, cat("cannot write ", path_, ": ", std::strerror(errno)),
              "check that the folder exists, is writable and has space");
}

}  // namespace qnn_llama

// MappedFile, of base/os.h.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/os.h"

namespace qnn_llama {

std::string FilePart::name() const { return cat("the model in file descriptor ", descriptor); }

MappedFile::MappedFile(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const std::string why = descriptor < 0 ? std::strerror(errno) : map({descriptor, 0, -1});
  if (descriptor >= 0) close(descriptor);
  if (!why.empty()) throw Error(Code::kIo, cat("cannot read ", path, ": ", why), "check the path");
}

MappedFile::MappedFile(const FilePart& part) {
  if (const std::string why = map(part); !why.empty()) {
    throw Error(
        Code::kIo, cat("cannot read ", part.name(), ": ", why),
        "check the descriptor, offset and length; an APK must store the model uncompressed");
  }
}

// Returns why it failed, or nothing.
std::string MappedFile::map(const FilePart& part) {
  struct stat status;
  if (fstat(part.descriptor, &status) != 0) return std::strerror(errno);
  if (!S_ISREG(status.st_mode)) return "it is not a regular file";
  if (part.offset < 0 || part.offset > status.st_size || part.size > status.st_size - part.offset) {
    return cat("offset ", part.offset, " and length ", part.size, " lie outside its ",
               status.st_size, " bytes");
  }
  const size_t size = part.size < 0 ? status.st_size - part.offset : part.size;
  if (size == 0) return "";
  const size_t lead = part.offset % sysconf(_SC_PAGESIZE);
  const void* data =
      mmap(nullptr, lead + size, PROT_READ, MAP_PRIVATE, part.descriptor, part.offset - lead);
  if (data == MAP_FAILED) return std::strerror(errno);
  pages_ = {static_cast<const char*>(data), lead + size};
  bytes_ = pages_.substr(lead);
  return "";
}

MappedFile::~MappedFile() {
  if (!pages_.empty()) munmap(const_cast<char*>(pages_.data()), pages_.size());
}

void MappedFile::release_pages() const {
  if (!pages_.empty()) madvise(const_cast<char*>(pages_.data()), pages_.size(), MADV_DONTNEED);
}

}  // namespace qnn_llama

// Gives ExecuTorch the parts of the file that it asks for.
#pragma once

#include <executorch/runtime/core/data_loader.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "base/bytes.h"

namespace qnn_llama {

// Each part is a mapping of its own, so a QNN context leaves memory once it has loaded.
class SegmentLoader final : public executorch::runtime::DataLoader {
 public:
  template <typename T>
  using Result = executorch::runtime::Result<T>;
  using Buffer = executorch::runtime::FreeableBuffer;

  // Reads the very file that was verified, even if its name has since gone to another.
  SegmentLoader(int descriptor, size_t size)
      : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), size_(size) {
    static std::atomic<uint64_t> loaders{0};
    salt_ = ++loaders << 40;
  }
  SegmentLoader(const SegmentLoader&) = delete;
  SegmentLoader& operator=(const SegmentLoader&) = delete;
  ~SegmentLoader() override { close(descriptor_); }

  Result<size_t> size() const override { return size_; }

  Result<Buffer> load(size_t offset, size_t size, const SegmentInfo& info) const override {
    if (offset > size_ || size > size_ - offset) return executorch::runtime::Error::InvalidArgument;
    if (size == 0) return Buffer(nullptr, 0, nullptr);
    const size_t lead = offset % sysconf(_SC_PAGESIZE);
    void* pages =
        mmap(nullptr, lead + size, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor_, offset - lead);
    if (pages == MAP_FAILED) return executorch::runtime::Error::MemoryAllocationFailed;
    char* data = static_cast<char*>(pages) + lead;
    if (info.segment_type == SegmentInfo::Type::Backend) salt_signature(data, size);
    return Buffer(data, size, unmap, pages);
  }

 private:
  // The delegate keeps one context for each signature in the whole process, and counts no
  // references. Two exports can hold the same cached context, and closing one would break the
  // other; so each program's contexts get signatures of their own, in memory.
  void salt_signature(char* context, size_t size) const {
    constexpr uint32_t kMagic = 0x5678ABCD;  // followed by the signature
    if (size < 12 || qnn_llama::load<uint32_t>(context) != kMagic) return;
    const uint64_t signature = qnn_llama::load<uint64_t>(context + 4) ^ salt_;
    std::memcpy(context + 4, &signature, sizeof signature);
  }

  static void unmap(void* pages, void* data, size_t size) {
    munmap(pages, static_cast<char*>(data) - static_cast<char*>(pages) + size);
  }

  const int descriptor_;
  const size_t size_;
  uint64_t salt_;
};

}  // namespace qnn_llama

// The arrays that make up the `tokenizer` section, read in place.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace qnn_llama {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the tables are little-endian");

inline void check_tables(bool sound, const char* part) {
  if (sound) return;
  throw Error(Code::kBadFile, cat("the tokenizer's tables are damaged: bad ", part),
              "copy the file again, or export it again");
}

template <typename T>
class Array {
 public:
  Array() = default;
  Array(const T* data, size_t size) : data_(data), size_(size) {}

  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  size_t size() const { return size_; }
  const T& operator[](size_t index) const {
    assert(index < size_);
    return data_[index];
  }

 private:
  const T* data_ = nullptr;
  size_t size_ = 0;
};

// Each array is its size in bytes as a u32, its content, and padding to a multiple of 4.
class ArrayReader {
 public:
  explicit ArrayReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view text(const char* name) {
    uint32_t size = 0;
    check_tables(rest_.size() >= sizeof size, name);
    std::memcpy(&size, rest_.data(), sizeof size);
    rest_.remove_prefix(sizeof size);
    const uint64_t padded = (uint64_t{size} + 3) / 4 * 4;
    check_tables(padded <= rest_.size(), name);
    const std::string_view content = rest_.substr(0, size);
    rest_.remove_prefix(padded);
    return content;
  }

  template <typename T>
  Array<T> array(const char* name) {
    static_assert(alignof(T) <= 4);
    const std::string_view content = text(name);
    check_tables(content.size() % sizeof(T) == 0, name);
    return {reinterpret_cast<const T*>(content.data()), content.size() / sizeof(T)};
  }

  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

}  // namespace qnn_llama

#include "engine/kv_cache.h"

#include <cstring>
#include <type_traits>

#include "engine/fill.h"

namespace qnn_llama {
namespace {

size_t row_bytes(const KvCache::Tensor& tensor) {
  return tensor.entry->inner * tensor.entry->bytes;
}

template <size_t kBytes>
using Constant = std::integral_constant<size_t, kBytes>;

}  // namespace

KvCache::KvCache(std::vector<Tensor> tensors, int capacity)
    : tensors_(std::move(tensors)), capacity_(capacity) {}

void KvCache::set_slots(int slots) {
  if (slots == slots_) return;
  for (const Tensor& tensor : tensors_) {
    const size_t count = tensor.entry->outer, row = row_bytes(tensor);
    for (size_t i = 0; i < count; ++i) {
      // Growing goes from the back, so that nothing is overwritten before it has moved.
      const size_t outer = slots > slots_ ? count - 1 - i : i;
      std::memmove(tensor.data + outer * slots * row, tensor.data + outer * slots_ * row,
                   size_ * row);
      clear(tensor, outer, size_, slots, slots);
    }
  }
  slots_ = slots;
}

void KvCache::append(int count, int tokens) {
  if (size_ + count > slots_) set_slots(capacity_);
  for (const Tensor& tensor : tensors_) copy_in(tensor, tensor.update, count, tokens);
  size_ += count;
}

// Transposed keys take one element a token in each of a thousand cache lines. So each line gets all
// its tokens at once.
void KvCache::append(const int* rows, int count, int tokens) {
  if (size_ + count > slots_) set_slots(capacity_);
  for (const Tensor& tensor : tensors_) {
    const auto gather = [&](auto bytes) {
      const size_t outer = tensor.entry->outer, stride = slots_ * bytes;
      char* out = tensor.data + size_ * bytes;
      const char* in = tensor.update;
      for (size_t i = 0; i < outer; ++i, out += stride, in += tokens * bytes) {
        for (int j = 0; j < count; ++j) std::memcpy(out + j * bytes, in + rows[j] * bytes, bytes);
      }
    };
    // A size known at compile time makes each copy one store.
    const size_t bytes = row_bytes(tensor);
    bytes == 1 ? gather(Constant<1>()) : bytes == 2 ? gather(Constant<2>()) : gather(bytes);
  }
  size_ += count;
}

void KvCache::truncate(int size) {
  if (size == size_) return;
  for (const Tensor& tensor : tensors_) {
    for (size_t outer = 0; outer < tensor.entry->outer; ++outer) {
      clear(tensor, outer, size, size_, slots_);
    }
  }
  size_ = size;
}

void KvCache::pack(const std::function<void(std::string_view)>& write) const {
  for (const Tensor& tensor : tensors_) {
    const size_t row = row_bytes(tensor);
    for (size_t outer = 0; outer < tensor.entry->outer; ++outer) {
      write({tensor.data + outer * slots_ * row, size_ * row});
    }
  }
}

void KvCache::unpack(const char* packed, int size) {
  truncate(0);
  if (size > slots_) set_slots(size);
  append_packed(packed, size, size);
}

void KvCache::copy_out(int first, int count, char* packed) const {
  for (const Tensor& tensor : tensors_) {
    const size_t row = row_bytes(tensor);
    for (size_t outer = 0; outer < tensor.entry->outer; ++outer, packed += count * row) {
      std::memcpy(packed, tensor.data + (outer * slots_ + first) * row, count * row);
    }
  }
}

void KvCache::append_packed(const char* packed, int count, int tokens) {
  if (size_ + count > slots_) set_slots(capacity_);
  for (const Tensor& tensor : tensors_) {
    copy_in(tensor, packed, count, tokens);
    packed += tokens * tensor.entry->slot_bytes();
  }
  size_ += count;
}

void KvCache::copy_in(const Tensor& tensor, const char* source, int count, int source_slots) const {
  const size_t row = row_bytes(tensor), outer = tensor.entry->outer, bytes = count * row;
  const size_t stride = slots_ * row, source_stride = source_slots * row;
  char* out = tensor.data + size_ * row;
  for (size_t i = 0; i < outer; ++i) {
    std::memcpy(out + i * stride, source + i * source_stride, bytes);
  }
}

void KvCache::clear(const Tensor& tensor, size_t outer, int from, int to, int slots) const {
  const CacheEntry& entry = *tensor.entry;
  fill(tensor.data + (outer * slots + from) * row_bytes(tensor), (to - from) * entry.inner,
       entry.bytes, entry.fill);
}

}  // namespace qnn_llama

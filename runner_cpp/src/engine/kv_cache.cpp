#include "engine/kv_cache.h"

#include <cstring>

#include "engine/fill.h"

namespace qnn_llama {
namespace {

size_t row_bytes(const KvCache::Tensor& tensor) {
  return tensor.entry->inner * tensor.entry->bytes;
}

// A size known at compile time makes each copy one store.
template <size_t kBytes>
void scatter(char* out, size_t out_stride, const char* in, size_t in_stride, size_t count) {
  for (size_t i = 0; i < count; ++i) std::memcpy(out + i * out_stride, in + i * in_stride, kBytes);
}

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

void KvCache::append(int first, int count, int tokens) {
  if (size_ + count > slots_) set_slots(capacity_);
  for (const Tensor& tensor : tensors_) {
    copy_in(tensor, tensor.update + first * row_bytes(tensor), count, tokens);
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
  for (const Tensor& tensor : tensors_) {
    copy_in(tensor, packed, size, size);
    packed += size * tensor.entry->slot_bytes();
  }
  size_ = size;
}

void KvCache::copy_in(const Tensor& tensor, const char* source, int count, int source_slots) const {
  const size_t row = row_bytes(tensor), outer = tensor.entry->outer, bytes = count * row;
  const size_t stride = slots_ * row, source_stride = source_slots * row;
  char* out = tensor.data + size_ * row;
  // Transposed keys take one element in each of a thousand rows.
  if (bytes == 1) return scatter<1>(out, stride, source, source_stride, outer);
  if (bytes == 2) return scatter<2>(out, stride, source, source_stride, outer);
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

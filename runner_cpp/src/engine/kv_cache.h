// The keys and values, kept in the very buffers that the graphs read.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "file/manifest.h"

namespace qnn_llama {

// Each tensor is [outer, slots, inner], where `slots` is that of the step in use. Slots from size()
// up always hold the fill value, so a result never depends on what the cache held earlier.
class KvCache {
 public:
  struct Tensor {
    const CacheEntry* entry;
    char* data;          // room for [outer, capacity, inner]
    const char* update;  // where a step writes [outer, tokens, inner]
  };

  KvCache(std::vector<Tensor> tensors, int capacity);

  int size() const { return size_; }

  // Lays the tensors out for a step with `slots` >= size(), in place.
  void set_slots(int slots);
  // Takes the first `count` tokens of the updates of a step of `tokens`.
  void append(int count, int tokens);
  // The same for the tokens in `count` of its `rows`.
  void append(const int* rows, int count, int tokens);
  void truncate(int size);

  // The packed form is [outer, size, inner] of each tensor in turn.
  void pack(const std::function<void(std::string_view)>& write) const;
  void unpack(const char* packed, int size);
  // Writes the packed form of `count` tokens, from `first` on.
  void copy_out(int first, int count, char* packed) const;
  // Takes the first `count` tokens of a packed form that has `tokens`.
  void append_packed(const char* packed, int count, int tokens);

 private:
  void copy_in(const Tensor& tensor, const char* source, int count, int source_slots) const;
  void clear(const Tensor& tensor, size_t outer, int from, int to, int slots) const;

  std::vector<Tensor> tensors_;
  int capacity_;
  int slots_ = 0;
  int size_ = 0;
};

}  // namespace qnn_llama

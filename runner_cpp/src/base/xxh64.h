// XXH64 with seed 0: the checksum of models and of saved conversations.
#pragma once

#include <cstdint>
#include <string_view>

namespace qnn_llama {

class Xxh64 {
 public:
  Xxh64();
  Xxh64& update(std::string_view bytes);
  uint64_t digest() const;

 private:
  static constexpr size_t kStripe = 32;

  void consume(const char* bytes, size_t stripes);

  uint64_t lanes_[4];
  uint64_t size_ = 0;
  char tail_[kStripe];  // the last size_ % kStripe bytes
};

inline uint64_t xxh64(std::string_view bytes) { return Xxh64().update(bytes).digest(); }

}  // namespace qnn_llama

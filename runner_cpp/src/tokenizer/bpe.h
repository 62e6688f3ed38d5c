// Byte-pair encoding of one word.
#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <string_view>
#include <vector>

#include "tokenizer/tables.h"

namespace qnn_llama {

// Merges the pair of the lowest rank, the leftmost first, until none is left.
//
// A heap orders the pairs of a short word. A long word gets a bucket for each rank, and one sweep
// over the buckets, which takes linear time; the heap is then only for the few new pairs whose rank
// the sweep has passed.
class Bpe {
 public:
  explicit Bpe(const TokenTables& tables) : tables_(tables) {}

  // Appends the word's ids. If given, `starts` gets the byte of the word at which each one starts.
  void encode(std::string_view word, std::vector<int32_t>& ids,
              std::vector<size_t>* starts = nullptr);

 private:
  static constexpr uint32_t kNowhere = UINT32_MAX;

  struct Symbol {
    int32_t id;
    uint32_t previous, next;
    uint32_t rank;   // of merging with the next
    uint32_t start;  // in the word, in bytes
  };

  void spell(std::string_view word);
  void add(int32_t id, size_t start);
  void offer(uint32_t position);
  void merge(uint32_t rank, uint32_t position);
  void drain_heap();
  void sweep_buckets();

  const TokenTables& tables_;
  std::vector<Symbol> symbols_;
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> heap_;  // rank, position
  std::vector<std::vector<uint32_t>> buckets_;                                 // positions by rank
  uint32_t first_bucket_ = kNoRank;  // lower ranks go to the heap
};

}  // namespace qnn_llama

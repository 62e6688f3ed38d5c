#include "tokenizer/bpe.h"

#include <algorithm>

#include "base/utf8.h"

namespace qnn_llama {
namespace {

// A sweep visits every bucket, so it pays only for a word with at least one symbol to this many.
constexpr size_t kBucketsPerSymbol = 16;

}  // namespace

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids, std::vector<size_t>* starts) {
  const auto put = [&](int32_t id, size_t start) {
    ids.push_back(id);
    if (starts) starts->push_back(start);
  };
  if (tables_.has(TokenTables::kIgnoreMerges)) {
    if (const int32_t id = tables_.word_id(word); id != kNoId) return put(id, 0);
  }
  spell(word);
  if (symbols_.empty()) return;
  symbols_.back().next = kNowhere;

  const bool is_long = symbols_.size() * kBucketsPerSymbol > tables_.merges().size();
  if (is_long) buckets_.resize(tables_.merges().size());
  first_bucket_ = is_long ? 0 : kNoRank;
  for (uint32_t position = 0; position < symbols_.size(); ++position) offer(position);
  is_long ? sweep_buckets() : drain_heap();

  for (uint32_t at = 0; at != kNowhere; at = symbols_[at].next) {
    put(symbols_[at].id, symbols_[at].start);
  }
}

// Gives each byte, or each character, its symbol. What the vocabulary lacks is spelt in byte tokens
// if it can be, else becomes the unknown token, else is dropped.
void Bpe::spell(std::string_view word) {
  symbols_.clear();
  const bool byte_level = tables_.has(TokenTables::kByteLevel);
  bool owes_unknown = false;
  size_t unknown_start = 0;
  const auto pay = [&] {
    if (owes_unknown && tables_.unknown_id() != kNoId) add(tables_.unknown_id(), unknown_start);
    owes_unknown = false;
  };
  const auto has_token = [&](char byte) { return tables_.byte_id(byte) != kNoId; };

  for (size_t at = 0; at < word.size();) {
    const size_t start = at;
    const int32_t id =
        byte_level ? tables_.byte_id(word[at++]) : tables_.character_id(utf8::next(word, at));
    if (id != kNoId) {
      pay();
      add(id, start);
    } else if (std::all_of(word.begin() + start, word.begin() + at, has_token)) {
      // As in `tokenizers`, these overtake an unknown token that is still owed.
      for (size_t i = start; i < at; ++i) add(tables_.byte_id(word[i]), i);
    } else {
      if (!tables_.has(TokenTables::kFuseUnknown)) pay();
      if (!owes_unknown) unknown_start = start;
      owes_unknown = true;
    }
  }
  pay();
}

void Bpe::add(int32_t id, size_t start) {
  const auto position = static_cast<uint32_t>(symbols_.size());
  symbols_.push_back({id, position == 0 ? kNowhere : position - 1, position + 1, kNoRank,
                      static_cast<uint32_t>(start)});
}

// Queues the pair that starts at `position`.
void Bpe::offer(uint32_t position) {
  Symbol& symbol = symbols_[position];
  symbol.rank =
      symbol.next == kNowhere ? kNoRank : tables_.rank(symbol.id, symbols_[symbol.next].id);
  if (symbol.rank == kNoRank) return;
  if (symbol.rank < first_bucket_) {
    heap_.push(uint64_t{symbol.rank} << 32 | position);
  } else {
    buckets_[symbol.rank].push_back(position);
  }
}

void Bpe::merge(uint32_t rank, uint32_t position) {
  Symbol& left = symbols_[position];
  if (left.rank != rank) return;  // a merge has changed this pair since it was queued
  Symbol& right = symbols_[left.next];
  right.rank = kNoRank;
  left.id = tables_.merges()[rank].merged;
  left.next = right.next;
  if (left.next != kNowhere) symbols_[left.next].previous = position;
  if (left.previous != kNowhere) offer(left.previous);
  offer(position);
}

void Bpe::drain_heap() {
  while (!heap_.empty()) {
    const uint64_t best = heap_.top();
    heap_.pop();
    merge(best >> 32, static_cast<uint32_t>(best));
  }
}

void Bpe::sweep_buckets() {
  for (uint32_t rank = 0; rank < buckets_.size(); ++rank) {
    if (buckets_[rank].empty()) continue;
    first_bucket_ = rank + 1;
    std::vector<uint32_t> positions = std::move(buckets_[rank]);
    // They nearly always come from one pass over the word, and so in order.
    if (!std::is_sorted(positions.begin(), positions.end())) {
      std::sort(positions.begin(), positions.end());
    }
    for (uint32_t position : positions) {
      merge(rank, position);
      drain_heap();
    }
  }
}

}  // namespace qnn_llama

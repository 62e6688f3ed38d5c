// The `tokenizer` section, checked and indexed. llm/text/tokenizer.py writes it.
#pragma once

#include <bitset>
#include <cstdint>
#include <string_view>
#include <vector>

#include "tokenizer/arrays.h"
#include "tokenizer/hash_index.h"
#include "tokenizer/unicode.h"

namespace qnn_llama {

inline constexpr int32_t kNoId = -1;
inline constexpr uint32_t kNoRank = HashIndex::kNone;
inline constexpr std::string_view kMetaspace = "\xE2\x96\x81";  // SentencePiece's space, U+2581

// A step of splitting text into words.
enum class SplitStep : uint32_t {
  kGpt2,
  kLlama3,
  kQwen2,
  kDigits,
  kDigitRuns,
  kPrefixSpace,
  kMetaspaceAlways,
  kMetaspaceFirst,
  kMetaspaceNever,
  kSplitAtMetaspace,
  kTekken,
  kCount,
};

struct Merge {
  int32_t left, right, merged;
};

struct AddedToken {
  enum Flag : uint32_t { kSingleWord = 1, kLeftStrip = 2, kRightStrip = 4, kNormalized = 8 };

  int32_t id;
  uint32_t flags;
  std::string_view pattern;  // valid UTF-8, and not empty
};

struct AddedTokens {
  std::vector<AddedToken> sorted;  // by pattern
  std::bitset<256> first_bytes;
};

class TokenTables {
 public:
  enum Option : uint32_t {
    kByteLevel = 1,
    kNfc = 2,
    kPrependMetaspace = 4,
    kReplaceSpaces = 8,
    kIgnoreMerges = 16,
    kFuseUnknown = 32,
    kDropFirstSpace = 64,
  };
  static constexpr size_t kMaxSteps = 8;

  // Throws Error unless every id and offset is in range, so that nothing else needs to check.
  explicit TokenTables(std::string_view section);

  bool has(Option option) const { return options_ & option; }
  const Array<SplitStep>& steps() const { return steps_; }
  const Unicode& unicode() const { return unicode_; }
  // Those that are matched after normalizing, or those matched before.
  const AddedTokens& added(bool normalized) const { return added_[normalized]; }

  int32_t size() const { return static_cast<int32_t>(flags_.size()); }
  bool contains(int32_t id) const { return id >= 0 && id < size(); }
  bool is_control(int32_t id) const { return contains(id) && flags_[id] & kControl; }
  std::string_view bytes(int32_t id) const {
    return contains(id) ? bytes_.substr(offsets_[id], offsets_[id + 1] - offsets_[id]) : "";
  }
  size_t longest_token() const { return longest_token_; }

  // Each gives kNoId where the vocabulary has no such token.
  int32_t unknown_id() const { return unknown_id_; }
  int32_t byte_id(char byte) const { return byte_ids_[static_cast<uint8_t>(byte)]; }
  int32_t character_id(uint32_t c) const;
  int32_t word_id(std::string_view word) const;  // only with kIgnoreMerges

  const Array<Merge>& merges() const { return merges_; }  // best first
  uint32_t rank(int32_t left, int32_t right) const;       // in merges(), or kNoRank

 private:
  enum Flag : uint8_t { kControl = 1, kWholeWord = 2 };
  struct Character {
    uint32_t code_point;
    int32_t id;
  };

  void read_tokens(ArrayReader& reader);
  void read_symbols(ArrayReader& reader);
  void read_merges(ArrayReader& reader);
  void read_added_tokens(ArrayReader& reader);

  uint32_t options_ = 0;
  int32_t unknown_id_ = kNoId;
  Array<SplitStep> steps_;
  Array<uint32_t> offsets_;
  std::string_view bytes_;
  Array<uint8_t> flags_;
  size_t longest_token_ = 0;
  Array<int32_t> byte_ids_;
  Array<Character> characters_;
  Array<Merge> merges_;
  AddedTokens added_[2];
  Unicode unicode_;
  HashIndex words_;
  HashIndex pairs_;
};

}  // namespace qnn_llama

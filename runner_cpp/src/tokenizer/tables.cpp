#include "tokenizer/tables.h"

#include <algorithm>
#include <functional>

#include "base/utf8.h"

namespace qnn_llama {
namespace {

constexpr std::string_view kMagic = "QTK1";

uint64_t pair_key(int32_t left, int32_t right) { return uint64_t(left) << 32 | uint32_t(right); }
uint64_t word_key(std::string_view word) { return std::hash<std::string_view>()(word); }

}  // namespace

TokenTables::TokenTables(std::string_view section) {
  check_tables(section.substr(0, kMagic.size()) == kMagic, "magic number");
  check_tables(reinterpret_cast<uintptr_t>(section.data()) % 4 == 0, "alignment");
  ArrayReader reader(section.substr(kMagic.size()));

  const auto settings = reader.array<int32_t>("settings");
  check_tables(settings.size() == 2, "settings");
  options_ = settings[0];
  unknown_id_ = settings[1];
  check_tables(options_ < 2 * kDropFirstSpace, "options");

  steps_ = reader.array<SplitStep>("steps");
  check_tables(steps_.size() <= kMaxSteps, "steps");
  for (SplitStep step : steps_) check_tables(step < SplitStep::kCount, "steps");

  read_tokens(reader);
  read_symbols(reader);
  read_merges(reader);
  read_added_tokens(reader);
  unicode_ = Unicode(reader);
  check_tables(reader.done(), "size");
}

void TokenTables::read_tokens(ArrayReader& reader) {
  offsets_ = reader.array<uint32_t>("token offsets");
  bytes_ = reader.text("token bytes");
  flags_ = reader.array<uint8_t>("token flags");
  check_tables(flags_.size() > 0 && offsets_.size() == flags_.size() + 1, "token count");
  check_tables(std::is_sorted(offsets_.begin(), offsets_.end()), "token offsets");
  check_tables(offsets_[size()] == bytes_.size(), "token offsets");

  if (has(kIgnoreMerges)) words_ = HashIndex(size());
  for (int32_t id = 0; id < size(); ++id) {
    const std::string_view word = bytes(id);
    longest_token_ = std::max(longest_token_, word.size());
    if (has(kIgnoreMerges) && flags_[id] & kWholeWord) {
      words_.insert(word_key(word), id, [&](uint32_t other) { return bytes(other) == word; });
    }
  }
}

void TokenTables::read_symbols(ArrayReader& reader) {
  check_tables(unknown_id_ == kNoId || contains(unknown_id_), "unknown token");
  byte_ids_ = reader.array<int32_t>("byte tokens");
  check_tables(byte_ids_.size() == 256, "byte tokens");
  for (int32_t id : byte_ids_) check_tables(id == kNoId || contains(id), "byte tokens");
  characters_ = reader.array<Character>("characters");
  for (size_t i = 0; i < characters_.size(); ++i) {
    const bool sorted = i == 0 || characters_[i - 1].code_point < characters_[i].code_point;
    check_tables(sorted && contains(characters_[i].id), "characters");
  }
}

void TokenTables::read_merges(ArrayReader& reader) {
  merges_ = reader.array<Merge>("merges");
  pairs_ = HashIndex(merges_.size());
  for (uint32_t rank = 0; rank < merges_.size(); ++rank) {
    const Merge& merge = merges_[rank];
    check_tables(contains(merge.left) && contains(merge.right) && contains(merge.merged), "merges");
    pairs_.insert(pair_key(merge.left, merge.right), rank, [&](uint32_t other) {
      return merges_[other].left == merge.left && merges_[other].right == merge.right;
    });
  }
}

void TokenTables::read_added_tokens(ArrayReader& reader) {
  struct Row {
    int32_t id;
    uint32_t flags, begin, end;
  };
  const auto rows = reader.array<Row>("added tokens");
  const std::string_view text = reader.text("added tokens' text");
  for (const Row& row : rows) {
    check_tables(contains(row.id) && row.begin < row.end && row.end <= text.size(), "added tokens");
    const std::string_view pattern = text.substr(row.begin, row.end - row.begin);
    AddedTokens& tokens = added_[(row.flags & AddedToken::kNormalized) != 0];
    const bool sorted = tokens.sorted.empty() || tokens.sorted.back().pattern < pattern;
    check_tables(sorted && utf8::repaired(pattern) == pattern, "added tokens' text");
    tokens.sorted.push_back({row.id, row.flags, pattern});
    tokens.first_bytes.set(static_cast<uint8_t>(pattern[0]));
  }
}

int32_t TokenTables::character_id(uint32_t c) const {
  const auto found = std::partition_point(characters_.begin(), characters_.end(),
                                          [&](const Character& row) { return row.code_point < c; });
  return found != characters_.end() && found->code_point == c ? found->id : kNoId;
}

int32_t TokenTables::word_id(std::string_view word) const {
  if (word.size() > longest_token_) return kNoId;
  const uint32_t id = words_.find(word_key(word), [&](uint32_t row) { return bytes(row) == word; });
  return id == HashIndex::kNone ? kNoId : static_cast<int32_t>(id);
}

uint32_t TokenTables::rank(int32_t left, int32_t right) const {
  return pairs_.find(pair_key(left, right), [&](uint32_t row) {
    return merges_[row].left == left && merges_[row].right == right;
  });
}

}  // namespace qnn_llama

#include "tokenizer/unicode.h"

#include <algorithm>
#include <tuple>

#include "base/utf8.h"

namespace qnn_llama {
namespace {

// A Hangul syllable is a lead, a vowel and maybe a tail, and its code point follows from theirs.
constexpr uint32_t kFirstSyllable = 0xAC00, kFirstLead = 0x1100, kFirstVowel = 0x1161;
constexpr uint32_t kNoTail = 0x11A7;
constexpr uint32_t kLeads = 19, kVowels = 21, kTails = 28;

constexpr auto kByWhole = [](const auto& a, const auto& b) { return a.whole < b.whole; };
constexpr auto kByPair = [](const auto& a, const auto& b) {
  return std::tie(a.first, a.second) < std::tie(b.first, b.second);
};

}  // namespace

Unicode::Unicode(ArrayReader& reader)
    : block_of_(reader.array<uint16_t>("block index")),
      blocks_(reader.array<uint16_t>("character properties")),
      parts_(reader.array<Part>("decompositions")),
      compositions_(reader.array<Composition>("compositions")) {
  check_tables(block_of_.size() == utf8::kCodePoints / kBlock, "block index");
  for (uint16_t block : block_of_) check_tables(block < blocks_.size() / kBlock, "block index");
  check_tables(std::is_sorted(parts_.begin(), parts_.end(), kByWhole), "decompositions");
  for (const Part& row : parts_) check_tables(utf8::is_scalar(row.part), "decompositions");
  check_tables(std::is_sorted(compositions_.begin(), compositions_.end(), kByPair), "compositions");
  for (const auto& row : compositions_) check_tables(utf8::is_scalar(row.composed), "compositions");
}

size_t Unicode::skip(std::string_view text, size_t at, uint16_t mask, uint16_t value) const {
  for (size_t after = at; at < text.size(); at = after) {
    if ((properties(utf8::next(text, after)) & mask) != value) break;
  }
  return at;
}

void Unicode::append_nfc(std::string_view text, std::string& out,
                         std::vector<uint32_t>* widths) const {
  std::vector<uint32_t> characters, run_widths;
  for (size_t done = 0; done < text.size();) {
    // Only a run of unstable characters, with the one character before it, can change.
    size_t at = skip(text, done, kUnstable, 0);
    const size_t end = skip(text, at, kUnstable);
    if (done < at && at < end) utf8::previous(text, at);
    const std::string_view stable = text.substr(done, at - done);
    out += stable;

    characters.clear();
    run_widths.clear();
    while (at < end) {
      decompose(utf8::next(text, at), characters);
      run_widths.resize(characters.size());
      run_widths.back() = 1;
    }
    order_marks(characters);
    compose(characters, run_widths);
    for (uint32_t c : characters) utf8::append(c, out);
    if (widths) {
      widths->insert(widths->end(), utf8::length(stable), 1);
      widths->insert(widths->end(), run_widths.begin(), run_widths.end());
    }
    done = end;
  }
}

// A Hangul syllable stays whole, since composing would only put it together again.
void Unicode::decompose(uint32_t c, std::vector<uint32_t>& out) const {
  const auto [first, last] = std::equal_range(parts_.begin(), parts_.end(), Part{c, 0}, kByWhole);
  if (first == last) out.push_back(c);
  for (auto row = first; row != last; ++row) out.push_back(row->part);
}

void Unicode::order_marks(std::vector<uint32_t>& characters) const {
  const auto is_starter = [&](uint32_t c) { return combining_class(c) == 0; };
  const auto by_class = [&](uint32_t a, uint32_t b) {
    return combining_class(a) < combining_class(b);
  };
  for (auto last = characters.begin(); last != characters.end();) {
    const auto first = std::find_if_not(last, characters.end(), is_starter);
    last = std::find_if(first, characters.end(), is_starter);
    if (!std::is_sorted(first, last, by_class)) std::stable_sort(first, last, by_class);
  }
}

void Unicode::compose(std::vector<uint32_t>& characters, std::vector<uint32_t>& widths) const {
  uint32_t* starter = nullptr;
  int last_class = -1;  // of the last character kept since the starter
  size_t kept = 0;
  for (size_t i = 0; i < characters.size(); ++i) {
    const uint32_t c = characters[i];
    const int own_class = combining_class(c);
    if (starter != nullptr && last_class < own_class) {
      if (const uint32_t both = composed(*starter, c)) {
        *starter = both;
        widths[starter - characters.data()] += widths[i];
        continue;
      }
    }
    if (own_class == 0) starter = &characters[kept];
    last_class = own_class == 0 ? -1 : own_class;
    widths[kept] = widths[i];
    characters[kept++] = c;
  }
  characters.resize(kept);
  widths.resize(kept);
}

uint32_t Unicode::composed(uint32_t first, uint32_t second) const {
  const uint32_t lead = first - kFirstLead, vowel = second - kFirstVowel;
  if (lead < kLeads && vowel < kVowels) return kFirstSyllable + (lead * kVowels + vowel) * kTails;
  const uint32_t syllable = first - kFirstSyllable, tail = second - kNoTail;
  if (syllable < kLeads * kVowels * kTails && syllable % kTails == 0 && tail > 0 && tail < kTails) {
    return first + tail;
  }
  const auto [found, end] = std::equal_range(compositions_.begin(), compositions_.end(),
                                             Composition{first, second, 0}, kByPair);
  return found == end ? 0 : found->composed;
}

}  // namespace qnn_llama

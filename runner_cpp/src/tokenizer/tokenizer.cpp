#include "tokenizer/tokenizer.h"

#include <algorithm>

#include "base/utf8.h"
#include "tokenizer/added.h"
#include "tokenizer/bpe.h"
#include "tokenizer/tables.h"
#include "tokenizer/words.h"

namespace qnn_llama {
namespace {

// Far more than any context holds, and little enough for 32-bit positions after normalizing.
constexpr size_t kMaxTextSize = size_t{1} << 28;

using Ranges = std::vector<Quote>;

// The first of sorted `ranges` that ends after `position`.
Ranges::const_iterator first_after(const Ranges& ranges, size_t position) {
  return std::partition_point(ranges.begin(), ranges.end(),
                              [&](const Quote& range) { return range.end <= position; });
}

// Turns positions in a text's bytes into indices of its characters. A position before the previous
// one counts as that one.
class CharacterCounter {
 public:
  explicit CharacterCounter(std::string_view text) : text_(text) {}

  size_t index_at(size_t position) {
    if (position >= end_) count_ += utf8::length(text_.substr(end_, position + 1 - end_));
    end_ = std::max(end_, position + 1);
    return count_ - 1;
  }

 private:
  std::string_view text_;
  size_t end_ = 0, count_ = 0;  // of the bytes that were read, and the characters among them
};

// One run of the pipeline: added tokens, normalizer, normalized added tokens, words, BPE.
class Encoder {
 public:
  Encoder(const TokenTables& tables, std::string_view text, const Ranges& quoted,
          const std::vector<int32_t>& reserved, const std::vector<std::string>& marks,
          std::vector<size_t>* offsets)
      : tables_(tables),
        text_(text),
        quoted_(quoted),
        reserved_(reserved),
        marks_(marks),
        offsets_(offsets) {
    if (text.size() <= kMaxTextSize) return;
    throw Error(Code::kTooLong,
                cat("the text has ", text.size(), " bytes, and the limit is ", kMaxTextSize),
                "shorten it");
  }

  std::vector<int32_t> run() && {
    CharacterCounter counter(text_);
    for (const Piece& piece : split(text_, quoted_, false)) {
      if (offsets_) origins_ = {counter.index_at(std::min(piece.range.begin, text_.size() - 1))};
      next_character_ = 0;
      piece.id == kNoId ? encode_text(piece.range) : put_added_token(piece.id);
    }
    return std::move(ids_);
  }

 private:
  void encode_text(TextRange range) {
    normalize(range);
    const std::string_view text = normalized_;
    CharacterCounter counter(text);
    for (const auto& [part, id] : split(text, normalized_quoted_, true)) {
      if (offsets_) next_character_ = counter.index_at(std::min(part.begin, text.size() - 1));
      if (id != kNoId) {
        put_added_token(id);
      } else {
        const bool at_start = range.begin == 0 && part.begin == 0;
        words_.split(text.substr(part.begin, part.end - part.begin), at_start);
      }
    }
  }

  void put_added_token(int32_t id) {
    ids_.push_back(id);
    if (offsets_) offsets_->push_back(origins_[next_character_]);
  }

  void encode_word(std::string_view word, size_t inserted) {
    if (!offsets_) return bpe_.encode(word, ids_);
    std::vector<size_t> starts;
    bpe_.encode(word, ids_, &starts);
    CharacterCounter counter(word);
    for (const size_t start : starts) {
      const size_t index = std::max(counter.index_at(start), inserted) - inserted;
      offsets_->push_back(origins_[next_character_ + index]);
    }
    next_character_ += utf8::length(word) - inserted;
  }

  std::vector<Piece> split(std::string_view text, const Ranges& quoted, bool normalized) const {
    // The normalizer gave these tokens, but for SentencePiece's user-defined symbols, a metaspace.
    // It is fine for that alone to be quoted text.
    const bool prepended = normalized && tables_.has(TokenTables::kPrependMetaspace);
    const auto hidden = [&](int32_t id, TextRange range) -> size_t {
      const bool spaced = prepended && text.substr(range.begin, kMetaspace.size()) == kMetaspace;
      auto quote = first_after(quoted, range.begin + (spaced ? kMetaspace.size() : 0));
      if (quote == quoted.end() || quote->begin >= range.end) return 0;
      const bool is_reserved = std::count(reserved_.begin(), reserved_.end(), id) != 0;
      if (is_reserved || tables_.is_control(id)) return quote->end;
      for (; quote != quoted.end() && quote->begin < range.end; ++quote) {
        if (quote->untrusted) return is_mark(id) ? quote->end : 0;
      }
      return 0;
    };
    return split_at_added_tokens(text, tables_.added(normalized), tables_.unicode(), hidden);
  }

  bool is_mark(int32_t id) const {
    const std::string_view bytes = tables_.bytes(id);
    return std::any_of(marks_.begin(), marks_.end(),
                       [&](const std::string& mark) { return bytes.find(mark) != bytes.npos; });
  }

  // Fills `normalized_`, piece by piece so as to learn where the quoted ranges go.
  void normalize(TextRange range) {
    normalized_ = tables_.has(TokenTables::kPrependMetaspace) ? kMetaspace : "";
    if (offsets_ && !normalized_.empty()) origins_.push_back(origins_.back());
    normalized_quoted_.clear();
    const std::string_view text = text_.substr(0, range.end);
    size_t done = range.begin;
    const auto advance = [&](size_t to) {
      // Cutting before a stable character does not change what NFC gives.
      to = tables_.unicode().skip(text, std::clamp(to, done, range.end), Unicode::kUnstable);
      append_normalized(text.substr(done, to - done));
      done = to;
      return normalized_.size();
    };
    for (auto quote = first_after(quoted_, range.begin);
         quote != quoted_.end() && quote->begin < range.end; ++quote) {
      const size_t begin = advance(quote->begin);
      normalized_quoted_.push_back({{begin, advance(quote->end)}, quote->untrusted});
    }
    advance(range.end);
  }

  void append_normalized(std::string_view text) {
    std::vector<uint32_t> widths;
    if (tables_.has(TokenTables::kNfc)) {
      composed_.clear();
      tables_.unicode().append_nfc(text, composed_, offsets_ ? &widths : nullptr);
      text = composed_;
    } else if (offsets_) {
      widths.assign(utf8::length(text), 1);
    }
    for (const uint32_t width : widths) origins_.push_back(origins_.back() + width);
    if (tables_.has(TokenTables::kReplaceSpaces)) {
      append_with_metaspaces(text, normalized_);
    } else {
      normalized_ += text;
    }
  }

  const TokenTables& tables_;
  const std::string_view text_;
  const Ranges& quoted_;
  const std::vector<int32_t>& reserved_;
  const std::vector<std::string>& marks_;
  std::vector<size_t>* const offsets_;  // null unless they are wanted

  std::vector<int32_t> ids_;
  std::string composed_;
  std::string normalized_;
  Ranges normalized_quoted_;
  // For offsets: where each character of normalized_ starts among those of text_, and then its end.
  std::vector<size_t> origins_;
  size_t next_character_ = 0;  // of normalized_, to be encoded
  Bpe bpe_{tables_};
  WordSplitter words_{
      tables_, [this](std::string_view word, size_t inserted) { encode_word(word, inserted); }};
};

}  // namespace

Tokenizer::Tokenizer(const void* tables, size_t size)
    : tables_(
          std::make_unique<TokenTables>(std::string_view(static_cast<const char*>(tables), size))) {
}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, ControlTokens controls,
                                       std::vector<size_t>* offsets) const {
  const std::string valid = utf8::repaired(text);
  Ranges quoted;
  if (controls == ControlTokens::kAsText)
    quoted.push_back({{0, valid.size()}, /*untrusted=*/false});
  if (offsets) offsets->clear();
  return Encoder(*tables_, valid, quoted, /*reserved=*/{}, /*marks=*/{}, offsets).run();
}

std::vector<int32_t> Tokenizer::encode_quoted(std::string_view text, const Ranges& quoted,
                                              const std::vector<int32_t>& reserved,
                                              const std::vector<std::string>& marks) const {
  return Encoder(*tables_, text, quoted, reserved, marks, nullptr).run();
}

std::string Tokenizer::decode(const std::vector<int32_t>& ids) const {
  TextDecoder decoder(*this);
  std::string text;
  for (int32_t id : ids) text += decoder.push(id);
  return text += decoder.flush();
}

int32_t Tokenizer::size() const { return tables_->size(); }
bool Tokenizer::is_control(int32_t id) const { return tables_->is_control(id); }
std::string_view Tokenizer::bytes(int32_t id) const { return tables_->bytes(id); }

TextDecoder::TextDecoder(const Tokenizer& tokenizer) : tables_(tokenizer.tables_.get()) {
  pending_.reserve(max_piece_size());
  piece_.reserve(max_piece_size());
  reset();
}

void TextDecoder::reset(bool continuation) {
  pending_.clear();
  drop_space_ = !continuation && tables_->has(TokenTables::kDropFirstSpace);
}

std::string_view TextDecoder::push(int32_t id) {
  std::string_view bytes = tables_->is_control(id) ? "" : tables_->bytes(id);
  if (drop_space_ && !bytes.empty()) {
    if (bytes[0] == ' ') bytes.remove_prefix(1);
    drop_space_ = false;
  }
  pending_ += bytes;
  piece_.clear();
  const size_t unfinished = utf8::append_repaired(pending_, piece_);
  pending_.erase(0, pending_.size() - unfinished);
  return piece_;
}

std::string_view TextDecoder::flush() {
  piece_ = pending_.empty() ? "" : utf8::kReplacement;
  pending_.clear();
  return piece_;
}

// What is pending gives one replacement at worst, and so does each byte of the token.
size_t TextDecoder::max_piece_size() const {
  return (1 + tables_->longest_token()) * utf8::kReplacement.size();
}

}  // namespace qnn_llama

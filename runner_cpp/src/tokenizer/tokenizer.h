// Text to token ids and back, exactly as Hugging Face's `tokenizers` does it. See docs/text.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace qnn_llama {

class TokenTables;

// Bytes [begin, end) of a text.
struct TextRange {
  size_t begin;
  size_t end;
};

// The part of a chat's text that comes from a message or a tool, and not from the template.
struct Quote : TextRange {
  bool untrusted;
};

// Whether a control token spelt out in a text, such as "<|im_end|>", becomes that token.
enum class ControlTokens { kAsText, kRecognised };

// Immutable, so any number of threads may share one.
class Tokenizer {
 public:
  // Checks every table, and throws Error on a bad one. The bytes are used in place: they must
  // outlive this object, and start at a multiple of 4.
  Tokenizer(const void* tables, size_t size);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Adds no BOS. Invalid UTF-8 is read as U+FFFD. If given, `offsets` gets for each id the index of
  // the character of `text` in which it starts, whatever the normalizer made of that character.
  std::vector<int32_t> encode(std::string_view text, ControlTokens controls,
                              std::vector<size_t>* offsets = nullptr) const;

  // Encodes valid UTF-8 as one text, but recognises neither a control token nor one of `reserved`
  // where it touches one of the `quoted` ranges, which are sorted and lie between characters. An
  // untrusted range also hides the added tokens that spell one of the `marks`.
  std::vector<int32_t> encode_quoted(std::string_view text, const std::vector<Quote>& quoted,
                                     const std::vector<int32_t>& reserved,
                                     const std::vector<std::string>& marks) const;

  // What a TextDecoder gives for all of `ids`.
  std::string decode(const std::vector<int32_t>& ids) const;

  // Ids are below this.
  int32_t size() const;
  bool is_control(int32_t id) const;
  // The bytes that a token stands for, which may be part of a character. Empty for an unknown id.
  std::string_view bytes(int32_t id) const;

 private:
  friend class TextDecoder;
  std::unique_ptr<const TokenTables> tables_;
};

// Turns ids into text as they come. Only the constructor allocates. Every piece is valid UTF-8,
// lasts until the next call, and is followed by a NUL.
class TextDecoder {
 public:
  // `tokenizer` must outlive the decoder, which starts as after reset().
  explicit TextDecoder(const Tokenizer& tokenizer);

  // Starts a new text. SentencePiece drops the space that starts a text, as is right for a chat
  // reply; `continuation` keeps it, as is right after a prompt that the model completes.
  void reset(bool continuation = false);

  // The characters that `id` completes. Control tokens and unknown ids give nothing.
  std::string_view push(int32_t id);

  // Ends the text: U+FFFD if it stops inside a character, else nothing.
  std::string_view flush();

  // No piece is longer than this.
  size_t max_piece_size() const;

 private:
  const TokenTables* tables_;
  std::string pending_;  // the start of a character
  std::string piece_;
  bool drop_space_ = false;
};

}  // namespace qnn_llama

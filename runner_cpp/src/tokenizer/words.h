// The pre-tokenizer: splits text into the words that BPE encodes one at a time.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "tokenizer/tables.h"

namespace qnn_llama {

// Appends `text` with a metaspace for each space.
void append_with_metaspaces(std::string_view text, std::string& out);

class WordSplitter {
 public:
  // `inserted` counts the spaces at the word's start that the text does not have. The other
  // characters of the words are those of the text, one for one.
  using OnWord = std::function<void(std::string_view word, size_t inserted)>;

  WordSplitter(const TokenTables& tables, OnWord on_word)
      : tables_(tables), on_word_(std::move(on_word)) {}

  // `text` is not empty. `at_start` tells that it starts the input, with no added token before it.
  void split(std::string_view text, bool at_start) { apply(0, text, at_start, /*inserted=*/0); }

 private:
  void apply(size_t step, std::string_view text, bool at_start, size_t inserted);

  const TokenTables& tables_;
  OnWord on_word_;
  std::array<std::string, TokenTables::kMaxSteps> rewritten_;
};

}  // namespace qnn_llama

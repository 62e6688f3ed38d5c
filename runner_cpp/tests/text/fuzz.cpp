// A seeded mutation fuzzer, meant for the sanitizers: damaged tables and chat formats must either
// be refused with an Error, or work. template_fuzz.cpp damages a template's tree.
//
//   qnn_llama_text_fuzz [ROUNDS [SEED]]
#include <algorithm>
#include <iostream>
#include <random>
#include <stdexcept>

#include "base/error.h"
#include "base/utf8.h"
#include "prompt/chat.h"
#include "sample.h"

namespace qnn_llama {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

class Fuzzer {
 public:
  explicit Fuzzer(uint32_t seed) : random_(seed) {}

  // Each returns whether its input was accepted.
  bool try_tables() {
    std::vector<SplitStep> steps(below(4));
    for (SplitStep& step : steps) step = SplitStep(below(size_t(SplitStep::kCount)));
    std::vector<std::string> arrays = sample::arrays(below(128), steps);
    for (size_t n = below(4); n > 0; --n) damage_array(arrays[below(arrays.size())]);
    std::string section = sample::section(arrays);
    if (below(8) == 0) damage_array(section);

    const std::vector<char> exact(section.begin(), section.end());  // no slack to overrun into
    try {
      const Tokenizer tokenizer(exact.data(), exact.size());
      use(tokenizer);
      use(ChatFormat(Json::parse(sample::kChat)), tokenizer);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  bool try_chat(const Tokenizer& tokenizer) {
    std::string json = pick({sample::kChat, sample::kTemplateChat});
    for (size_t n = 1 + below(2); n > 0; --n) damage_json(json);
    try {
      use(ChatFormat(Json::parse(json)), tokenizer);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  template <typename T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

  void damage_array(std::string& bytes) {
    const size_t at = below(std::min(bytes.size(), pick<size_t>({32, 1200, SIZE_MAX})) + 1);
    const auto value =
        pick<int32_t>({-1, -2, 0, 1, 3, 261, 262, 0xD800, 0x110000, INT32_MAX, INT32_MIN});
    switch (below(5)) {
      case 0:
        return bytes.resize(at);
      case 1:
        bytes += sample::raw({value});
        return;
      case 2:
        bytes.replace(at / 4 * 4, 4, sample::raw({value}));
        return;
      default:
        if (at < bytes.size()) bytes[at] ^= static_cast<char>(1 << below(8));
    }
  }

  void damage_json(std::string& json) {
    const size_t at = below(json.size());
    const size_t quote = json.find(": \"", at);
    if (below(2) == 0 && quote != std::string::npos) {
      const size_t size = below(2) * (json.find('"', quote + 3) - quote - 3);
      json.replace(quote + 3, size,
                   pick({"", "%", "%H", "%%%", "%e", "\\u0000", "\\ud800", "\xC3"}));
    } else {
      json.replace(at, below(3),
                   pick({"x", "\"", "{", "}", "[", ",", "null", "-1", "1e99", "\xFF"}));
    }
  }

  std::string text() {
    std::string text;
    for (size_t n = below(12); n > 0; --n) {
      text += pick({"a",  "b",     "abab",    " ",        "  ",       "\n",           "12",
                    "'",  "'ll",   "é",       "e\u0301",  "\u0323",   "\u1100\u1161", "▁",
                    "😀", "<end>", "<think>", "</think>", "\xE2\x96", "\xFF"});
    }
    return text;
  }

  void use(const Tokenizer& tokenizer) {
    for (const auto controls : {ControlTokens::kRecognised, ControlTokens::kAsText}) {
      std::vector<int32_t> ids = tokenizer.encode(text() + text(), controls);
      for (int32_t id : ids) require(id >= 0 && id < tokenizer.size(), "an id is out of range");
      for (int n = 0; n < 8; ++n) ids.push_back(static_cast<int32_t>(below(280)) - 8);
      TextDecoder decoder(tokenizer);
      for (int32_t id : ids) {
        const std::string_view piece = decoder.push(id);
        require(utf8::repaired(piece) == piece, "a piece is not UTF-8");
        require(piece.size() <= decoder.max_piece_size(), "a piece is too long");
      }
    }
  }

  void use(const ChatFormat& format, const Tokenizer& tokenizer) {
    Json messages = Json::array({});
    const auto add = [&](const char* role) {
      messages.push_back(Json::object({{"role", role}, {"content", text()}}));
    };
    if (below(2) == 0) add("system");
    const size_t count = 1 + below(4);
    for (size_t i = 0; i < count; ++i) add(i % 2 == 0 ? "user" : "assistant");
    ChatOptions options;
    using Ending = ChatOptions::Ending;
    if (count % 2 == 0)
      options.ending = below(2) ? Ending::kLastMessage : Ending::kWithinLastMessage;
    options.thinking = below(2) == 0;
    format.encode(tokenizer, format.repair({messages.array(), {}}, options), options);
  }

  std::mt19937 random_;
};

void fuzz(int rounds, uint32_t seed) {
  const int32_t options = TokenTables::kByteLevel | TokenTables::kNfc;
  const std::string section = sample::section(sample::arrays(options, {SplitStep::kQwen2}));
  const Tokenizer tokenizer(section.data(), section.size());
  const std::vector<int32_t> expected = {sample::kAba, sample::kEAcute, sample::kEnd};
  require(tokenizer.encode("abae\u0301<end>", ControlTokens::kRecognised) == expected,
          "the undamaged sample gives wrong ids");

  Fuzzer fuzzer(seed);
  int tables = 0, chats = 0;
  for (int round = 0; round < rounds; ++round) {
    tables += fuzzer.try_tables();
    chats += fuzzer.try_chat(tokenizer);
  }
  std::cout << "of " << rounds << " each, accepted " << tables << " tables and " << chats
            << " chat formats\n";
  require(std::min(tables, chats) > 0 && std::max(tables, chats) < rounds,
          "the mutations must lead to both outcomes");
}

}  // namespace
}  // namespace qnn_llama

int main(int argc, char** argv) {
  qnn_llama::fuzz(argc > 1 ? std::stoi(argv[1]) : 3000, argc > 2 ? std::stoul(argv[2]) : 1);
}

#include "openai/splitter.h"

#include <algorithm>
#include <random>

#include "check.h"

using namespace qnn_llama;

namespace {

const ThinkingFormat kThink{"<think>", "</think>"};
const ToolFormat kHermes{"<tool_call>", "</tool_call>", "arguments", true};
const ToolFormat kLlama{"", "", "parameters", false};
const ReplySplitter::Marks kQwen{&kThink, false, &kHermes, {"f", "g"}};

struct Parts : ReplySplitter::Sink {
  void add_reasoning(std::string_view text) override { reasoning += text; }
  void add_content(std::string_view text) override { content += text; }
  void add_call(const std::string& name, const std::string& given) override {
    calls += name + given;
  }

  std::string reasoning, content, calls;
};

std::string in_pieces(const ReplySplitter::Marks& marks, std::string_view text, size_t size) {
  Parts parts;
  ReplySplitter splitter(marks, parts);
  for (size_t at = 0; at < text.size(); at += size) splitter.push(text.substr(at, size));
  splitter.finish();
  return cat(parts.reasoning, "|", parts.content, "|", parts.calls);
}

// "reasoning|content|calls", which must be the same for pieces of any size.
std::string split(const std::string& text, const ReplySplitter::Marks& marks = kQwen) {
  const std::string whole = in_pieces(marks, text, text.size());
  for (const size_t size : {1, 2, 3, 7}) CHECK(in_pieces(marks, text, size) == whole);
  return whole;
}

std::string call(const std::string& json) { return "<tool_call>\n" + json + "\n</tool_call>"; }

const std::string kF = R"({"name": "f", "arguments": {"x": 1.50}})";

}  // namespace

TEST(reasoning_is_split_from_content) {
  CHECK(split("<think>\na\n\nb\n</think>\n\nc \n") == "a\n\nb|c \n|");
  CHECK(split("\n<think>\n\n</think>\n\nc") == "|c|");
  CHECK(split("<think>cut </thi") == "cut </thi||");
  CHECK(split("\na</think>b", {&kThink, true, nullptr, {}}) == "a|b|");
  for (const std::string plain : {" a <think>b</think>", "<thin", " \n", "<"}) {
    CHECK(split(plain) == "|" + plain + "|");
  }
  CHECK(split("<think>a</think>" + call(kF), {}) == "|<think>a</think>" + call(kF) + "|");
}

TEST(tool_calls_are_split_from_content) {
  const std::string g = R"({"arguments": {"s": "\"</tool_call>\\"}, "name": "g"})";
  CHECK(split("<think>" + call(kF) + "</think>") == call(kF) + "||");
  CHECK(split("<think>a</think>\n\n" + call(kF) + "\n" + call(g) + "\n") ==
        R"(a||f{"x":1.50}g{"s":"\"</tool_call>\\"})");
  CHECK(split("One.\n" + call(kF) + " Two.") == R"(|One. Two.|f{"x":1.50})");
  CHECK(split("<tool_call>" + kF) == R"(||f{"x":1.50})");
}

TEST(a_bad_call_loses_no_text) {
  for (const std::string& bad :
       {call("{"), call(R"({"name": "h", "arguments": {}})"), call(R"({"name": "f"})"),
        call(R"({"name": "f", "arguments": 1})"), call(R"({"name": "f", "arguments": {}, "x": 1})"),
        call(kF + " and"), call("\""), call("[]"), call(kF).substr(0, 30),
        "<tool_call>" + kF + "</tool"}) {
    CHECK(split("a \n" + bad + " b") == "|a \n" + bad + " b|");
  }
  CHECK(split(call("{") + call(kF)) == "|" + call("{") + R"(|f{"x":1.50})");
}

TEST(a_call_with_no_mark_is_the_whole_reply) {
  const ReplySplitter::Marks llama{nullptr, false, &kLlama, {"f"}};
  const std::string f = R"({"type": "function", "name": "f", "parameters": {}})";
  CHECK(split(" " + f + "\n", llama) == "||f{}");
  for (const std::string& text : {"Try " + f, f + " or", std::string(R"({"name": "Ann"})")}) {
    CHECK(split(text, llama) == "|" + text + "|");
  }
}

TEST(text_is_passed_on_once_it_is_certain) {
  Parts parts;
  ReplySplitter splitter(kQwen, parts);
  splitter.push("<think>a <");
  CHECK(parts.reasoning == "a");
  splitter.push("/think>b <t");
  CHECK(parts.content == "b");
  splitter.push("ool_call>" + kF + "</tool_call>");
  CHECK(parts.content == "b" && !parts.calls.empty());
}

TEST(fuzz_the_splitter) {
  const std::vector<std::string> pieces = {
      "<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</t", "\"", "\\",
      "{",       "}",        " ",           "\n",           "Z", "Z",   kF};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    for (int i = random() % 10; i >= 0; --i) text += pieces[random() % pieces.size()];
    const std::string parts = split(
        text,
        {round % 3 ? &kThink : nullptr, round % 3 == 1, round % 2 ? &kHermes : &kLlama, {"f"}});
    for (const char kept : {'Z', 'x', '\\'}) {
      CHECK(std::count(text.begin(), text.end(), kept) ==
            std::count(parts.begin(), parts.end(), kept));
    }
  }
}

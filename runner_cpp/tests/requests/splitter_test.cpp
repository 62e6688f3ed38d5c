#include "reply/splitter.h"

#include <algorithm>
#include <random>

#include "check.h"
#include "masks/reply_matcher.h"

using namespace qnn_llama;

namespace {

const ThinkingFormat kThink{"<think>", "</think>"};
const ToolFormat kHermes{"<tool_call>", "</tool_call>", "arguments", true};
const ToolFormat kLlama{"", "", "parameters", false};
const ToolFormat kList{"[CALLS]", "", "arguments", true, CallSyntax::kList};
const ToolFormat kNamed{"[CALLS]", "", "[ARGS]", true, CallSyntax::kNamed};
const ToolFormat kTags{"<tool_call>", "</tool_call>", "arguments", true, CallSyntax::kTags};

struct Parts : ReplySplitter::Sink {
  void add_reasoning(std::string_view text) override { reasoning += text; }
  void add_content(std::string_view text) override { content += text; }
  void begin_call(const std::string& name) override { calls += name; }
  void add_arguments(std::string_view json) override { calls += json; }

  std::string reasoning, content, calls;
};

// A model that thinks, and has two tools.
struct Reader {
  explicit Reader(const ToolFormat& format) {
    rules.thinking = kThink;
    rules.tool_format = format;
    rules.tools = {{"f", Json::parse(R"({"properties":{"x":{"type":"number"}},"required":["x"],
                       "additionalProperties":false})")},
                   {"g", Json::parse(R"({"properties":{"s":{"type":"string"},
                       "o":{"type":["string","null"],"maxLength":6},"b":{"type":"boolean"},
                       "l":{"type":"array"},"any":{}},"additionalProperties":false})")}};
    matcher.start(rules);
    form.thinking = &kThink;
    form.calls = matcher.calls();
  }

  std::string in_pieces(std::string_view text, size_t size) const {
    Parts parts;
    ReplySplitter splitter(form, parts);
    for (size_t at = 0; at < text.size(); at += size) splitter.push(text.substr(at, size));
    splitter.finish();
    return cat(parts.reasoning, "|", parts.content, "|", parts.calls);
  }

  // "reasoning|content|calls", which must be the same for pieces of any size.
  std::string split(const std::string& text) const {
    const std::string whole = in_pieces(text, text.size());
    for (const size_t size : {1, 2, 3, 7}) CHECK(in_pieces(text, size) == whole);
    return whole;
  }

  // Whether the masks let a model write the text, and stop.
  bool allows(std::string_view text) {
    schema::ReplyMatcher::State state = matcher.start(rules);
    const auto takes = [&](char byte) { return matcher.step(state, byte); };
    return std::all_of(text.begin(), text.end(), takes) && matcher.may_end(state);
  }

  std::string reply(const std::string& text) { return allows(text) ? split(text) : "masked"; }

  ReplyRules rules;
  schema::ReplyMatcher matcher;
  ReplySplitter::Form form;
};

std::string call(const std::string& body) { return "<tool_call>\n" + body + "\n</tool_call>"; }

std::string tagged(const char* name, std::vector<std::pair<const char*, const char*>> arguments) {
  std::string text = cat("<function=", name, ">\n");
  for (const auto& [key, value] : arguments) {
    text += cat("<parameter=", key, ">\n", value, "\n</parameter>\n");
  }
  return call(text + "</function>");
}

const std::string kF = R"({"name": "f", "arguments": {"x": 1.50}})", kCalledF = R"(f{"x":1.50})";

}  // namespace

TEST(reasoning_is_split_from_content) {
  Reader reader(kHermes);
  CHECK(reader.split("<think>\na\n\nb\n</think>\n\nc \n") == "a\n\nb|c \n|");
  CHECK(reader.split("\n<think>\n\n</think>\n\nc") == "|c|");
  CHECK(reader.split("<think>cut </thi") == "cut </thi||");
  for (const std::string plain : {" a <think>b</think>", "<thin", " \n", "<"}) {
    CHECK(reader.split(plain) == "|" + plain + "|");
  }
  reader.form.thinking_open = true;
  CHECK(reader.split("\na</think>b") == "a|b|");
  reader.form = {};
  CHECK(reader.split("<think>a</think>" + call(kF)) == "|<think>a</think>" + call(kF) + "|");
}

TEST(tool_calls_are_split_from_content) {
  Reader reader(kHermes);
  const std::string g = R"({"name": "g", "arguments": {"s": "\"</tool_call>\\"}})";
  CHECK(reader.reply("<think>a</think>\n\n" + call(kF) + "\n" + call(g) + "\n") ==
        R"(a||f{"x":1.50}g{"s":"\"</tool_call>\\"})");
  CHECK(reader.split("One.\n" + call(kF) + " Two.") == "|One. Two.|" + kCalledF);
  CHECK(reader.split("<tool_call>" + kF) == "||" + kCalledF);
  CHECK(reader.split("<tool_call>" + kF + "</tool") == "||" + kCalledF);
}

TEST(a_call_ends_the_thinking_but_its_mark_alone_does_not) {
  Reader reader(kHermes), tags(kTags);
  CHECK(reader.reply("<think>\nI ask.\n" + call(kF)) == "I ask.||" + kCalledF);
  for (const char* other : {R"({"name": "f", "parameters": {"x": 1.50}})",
                            R"({"arguments": {"x": 1.50}, "name": "f"})"}) {
    CHECK(reader.reply("<think>So" + call(other)) == "So||" + kCalledF);
  }
  CHECK(tags.reply("<think>So" + tagged("f", {{"x", "1.50"}})) == "So||" + kCalledF);
  CHECK(reader.reply("<think>" + call(R"({"name": "f", "arguments": {}})")) == "masked");
  const std::string musing = R"(Use <tool_call> tags, as in <tool_call>{"name": "h"} or)";
  CHECK(reader.reply("<think>" + musing + "</think>No.") == musing + "|No.|");
  CHECK(reader.reply("<think>" + musing + call(kF)) == musing + "||" + kCalledF);
}

TEST(a_bad_call_loses_no_text) {
  const Reader reader(kHermes);
  for (const std::string& bad :
       {call("{"), call(R"({"name": "h", "arguments": {}})"), call(R"({"name": "f"})"),
        call(R"({"name": "f", "arguments": 1})"), call(R"({"name": "f", "arguments": {}})"),
        call("\""), call("[]"), call(kF).substr(0, 30), call(kF).substr(0, 48)}) {
    CHECK(reader.split("a \n" + bad + " b") == "|a \n" + bad + " b|");
  }
  CHECK(reader.split(call("{") + call(kF)) == "|" + call("{") + "|" + kCalledF);
}

TEST(a_whole_answer_that_is_a_call_needs_no_marks) {
  for (const ToolFormat& format : {kHermes, kLlama, kList, kTags}) {
    Reader reader(format);
    for (const std::string& text :
         {" " + kF + "\n", "```json\n" + kF + "\n```", "```\n" + kF, "[" + kF + "]",
          std::string(R"({"name": "f", "parameters": {"x": 1.50}})"),
          std::string(R"({"type": "function", "name": "f", "parameters": {"x": 1.50}})"),
          std::string(R"({"arguments": {"x": 1.50}, "name": "f"})"), std::string("[f(x=1.50)]"),
          "```JSON\n" + kF + "```", kF + "\n" + format.close,
          R"({"type": "function", "function": )" + kF + "}",
          std::string(R"({"id": "1", "name": "f", "arguments": "{\"x\": 1.50}"})"),
          std::string("```python\n[f(x=1.50,)]\n```\n")}) {
      CHECK(reader.reply(text) == "||" + kCalledF);
      CHECK(reader.reply("<think>a</think>\n\n" + text) == "a||" + kCalledF);
    }
    CHECK(reader.reply(R"({"name": "g"})") == "||g{}");
    CHECK(reader.reply(R"({"arguments": {"l": [], "s": ""}, "name": "g"})") ==
          R"(||g{"s":"","l":[]})");
    CHECK(reader.reply("[g(s='a\nb', l=(1, 2))]") == R"(||g{"s":"a\nb","l":[1,2]})");
    CHECK(reader.reply(R"([g(s='it\'s "a"\n', o=None, b=True, l=[{'k': False}]), f(x=1.50)])") ==
          R"(||g{"s":"it's \"a\"\n","o":null,"b":true,"l":[{"k":false}]})" + kCalledF);
    for (const std::string& text :
         {"Try " + kF, "```json\n" + kF + "\n```\nThat is how.", std::string("[f is a tool]"),
          std::string(R"({"name": "Ada", "age": 36})"), std::string(R"({"name": "f", "age": 36})"),
          std::string(R"({"name": "h", "arguments": {}})"), std::string("[1, 2]"),
          std::string(R"({"arguments": {"x": "1"}, "name": "f"})"), std::string("```\nf(x=1)"),
          std::string("[g(ish)] is slang."), std::string(R"({"name": "f"})"),
          std::string(R"({"name": "f", "arguments": "{"})")}) {
      CHECK(reader.reply(text) == "|" + text + "|");
    }
    for (const char* misfit :
         {R"({"name": "f", "arguments": {"x": "1"}})", "[f(x='1')]", "[f(x=1, y=1)]"}) {
      CHECK(reader.reply(misfit) == "masked");
    }
  }
  CHECK(Reader(kHermes).reply(kF + ";\n" + kF) == "||" + kCalledF + kCalledF);
  CHECK(Reader(kHermes).reply(kF + " or") == "|" + kF + " or|");
  CHECK(Reader(kLlama).reply(kF + " or") == "masked");
}

TEST(mistral_writes_a_list_or_a_name_and_its_arguments) {
  Reader list(kList), named(kNamed);
  const std::string g = R"({"name": "g", "arguments": {}, "id": "abcDEF123"})";
  CHECK(list.reply("So[CALLS] [" + kF + ", " + g + "]") == "|So|" + kCalledF + "g{}");
  CHECK(list.split("[CALLS][" + kF + R"(, {"name": "g)") == R"(| {"name": "g|)" + kCalledF);
  CHECK(named.reply(R"([CALLS]f[ARGS]{"x": 1.50}[CALLS]g[ARGS]{})") == "||" + kCalledF + "g{}");
  for (const std::string& bad : {"[CALLS]" + kF, "[CALLS][" + kF, std::string("[CALLS][]")}) {
    CHECK(!list.allows(bad));
  }
  CHECK(!named.allows("[CALLS]h[ARGS]{}") && !named.allows("[CALLS]f[ARGS]{}"));
  list.rules.parallel = false;
  CHECK(list.allows("[CALLS][" + g + "]") && !list.allows("[CALLS][" + g + "," + g + "]"));
}

TEST(the_schema_says_what_a_value_between_tags_is) {
  Reader reader(kTags);
  const auto read = [&](const char* key, const char* value) {
    const std::string parts = reader.reply(tagged("g", {{key, value}}));
    return parts == "masked" ? parts : Json::parse(parts.substr(3)).member(key)->text();
  };
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"s", "12", R"("12")"},
      {"s", "", R"("")"},
      {"s", "None", R"("None")"},
      {"s", "\n a <b> \"\\n\" </param\né\n", R"("\n a <b> \"\\n\" </param\né\n")"},
      {"s", "{\"a\": 1}", R"("{\"a\": 1}")"},
      {"o", "None", "null"},
      {"o", "null", "null"},
      {"o", "Nonet", R"("Nonet")"},
      {"o", "sixsix", R"("sixsix")"},
      {"o", "seven77", "masked"},
      {"b", "True", "true"},
      {"b", "false", "false"},
      {"b", "yes", "masked"},
      {"l", "[1, \"<\", 'b', None]", R"([1,"<","b",null])"},
      {"any", "-2.5", "-2.5"},
      {"any", "12 Main St", R"("12 Main St")"},
      {"any", "{\"a\": []}", R"({"a":[]})"},
      {"other", "1", "masked"},
  };
  for (const auto& [key, value, json] : cases) CHECK(read(key, value) == json);
  CHECK(reader.reply(tagged("g", {}) + "\n" + tagged("g", {{"s", "a"}, {"b", "True"}})) ==
        R"(||g{}g{"s":"a","b":true})");
  CHECK(reader.reply(call("<function=g><parameter=s>a</parameter></function>")) ==
        R"(||g{"s":"a"})");
  CHECK(!reader.allows(tagged("f", {})) && !reader.allows(tagged("f", {{"x", "1, \"y\": 2"}})));
}

TEST(text_and_arguments_are_passed_on_once_they_are_certain) {
  Reader reader(kHermes);
  reader.form.streams_calls = true;
  Parts parts;
  ReplySplitter splitter(reader.form, parts);
  splitter.push("<think>a <");
  CHECK(parts.reasoning == "a");
  splitter.push("/think>\n");
  CHECK(splitter.awaits_answer());
  splitter.push("```py\nb <t");
  CHECK(parts.content == "```py\nb" && !splitter.awaits_answer());
  splitter.push(R"(ool_call>{"name": "g", "arguments": {"s": "a lo)");
  CHECK(parts.calls == R"(g{"s":"a lo)");
  splitter.finish();
  CHECK(parts.content == "```py\nb" && parts.calls == R"(g{"s":"a lo)");
}

TEST(fuzz_the_splitter) {
  const std::vector<std::string> pieces = {
      "<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</t", "\"", "\\", "[CALLS]",
      "{",       "}",        " ",           "\n",           "Z", "Z",   kF,   "[",  "```"};
  std::mt19937 random(1);
  for (const ToolFormat& format : {kHermes, kLlama, kList, kNamed, kTags}) {
    Reader reader(format);
    for (int round = 0; round < 600; ++round) {
      std::string text;
      for (int i = random() % 10; i >= 0; --i) text += pieces[random() % pieces.size()];
      reader.form.thinking = round % 3 ? &kThink : nullptr;
      reader.form.thinking_open = round % 3 == 1;
      reader.form.streams_calls = round % 2;
      const std::string parts = reader.split(text);
      for (const char kept : {'Z', 'x', '\\'}) {
        CHECK(std::count(text.begin(), text.end(), kept) ==
              std::count(parts.begin(), parts.end(), kept));
      }
    }
  }
}

// A model that writes random pieces, as far as the masks let it, and else the first byte that fits.
TEST(fuzz_calls_in_every_syntax) {
  const std::vector<std::string> pieces = {"\n</parameter>",
                                           "</function>",
                                           "<parameter=",
                                           "\n",
                                           "<",
                                           "</",
                                           "None",
                                           "Tru",
                                           "1",
                                           "-",
                                           "e",
                                           "\"",
                                           "'",
                                           "\\",
                                           "é",
                                           ",",
                                           "[",
                                           "]",
                                           "{",
                                           "}}",
                                           ")",
                                           "g"};
  std::mt19937 random(2);
  for (const ToolFormat& format : {kHermes, kList, kNamed, kTags, kLlama}) {
    Reader reader(format);
    for (int round = 0; round < 150; ++round) {
      schema::ReplyMatcher::State state = reader.matcher.start(reader.rules);
      std::string text;
      const auto write = [&](const std::string& piece) {
        schema::ReplyMatcher::State next = state;
        const auto takes = [&](char byte) { return reader.matcher.step(next, byte); };
        if (!std::all_of(piece.begin(), piece.end(), takes)) return false;
        return state = next, text += piece, true;
      };
      CHECK(write(format.open.empty() ? "[g(s=" : format.open));
      while (!reader.matcher.may_end(state)) {
        if (write(pieces[random() % pieces.size()]) || random() % 4) continue;
        int tried = 0;
        for (const int first = random(); tried < 128; ++tried) {
          if (write(std::string(1, (unsigned(first) + tried) % 128))) break;
        }
        CHECK(tried < 128 && text.size() < 100000);
      }
      const std::string parts = reader.split(text);
      CHECK(parts.substr(0, 4) == "||f{" || parts.substr(0, 4) == "||g{");
    }
  }
}

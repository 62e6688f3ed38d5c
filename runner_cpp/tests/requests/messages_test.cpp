// The forms of a message that clients send, and what a template gets of each.
#include "openai/messages.h"

#include <utility>

#include "check.h"
#include "requests.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

std::string read(const std::string& message) {
  IgnoredKeys ignored;
  const Json json = Json::parse(cat(R"({"messages":[{)", message, "}]}"));
  const std::string text = read_messages(Fields(ignored, json, "", {"messages"})).text();
  return text.substr(2, text.size() - 4);
}

const std::string kAssistant = R"("role":"assistant",)";

std::string prompt_of(Toy& toy, const std::string& request) {
  Ids ids;
  const Json reply = ask(toy, request);
  for (const Json& id : reply["runner"]["prompt_ids"].array()) ids.push_back(id.integer());
  return toy.session.model().tokenizer->decode(ids);
}

}  // namespace

TEST(messages_have_their_reasoning_under_one_name) {
  for (const char* keys :
       {R"("content":"a","reasoning":"r")", R"("content":"a","thinking":"r")",
        R"("content":"a","reasoning_content":"","reasoning_text":"r")",
        R"("content":[{"type":"thinking","thinking":"r","signature":"s"},"a"],"reasoning":"r")",
        R"("content":[{"type":"thinking","thinking":[{"text":"r"}]},{"type":"text","text":"a"}])",
        R"("content":[{"type":"reasoning","text":"r"},{"type":"refusal","refusal":"a"}])",
        R"("content":[{"type":"redacted_thinking"}],"refusal":"a","reasoning":"r")"}) {
    CHECK(read(kAssistant + keys) == kAssistant + R"("content":"a","reasoning_content":"r")");
  }
  CHECK_FAILS(kInvalidArgument, "type' is 'thinking'",
              read(R"("role":"user","content":[{"type":"thinking","thinking":"r"}])"));
}

TEST(messages_keep_arguments_that_are_no_object_as_text) {
  const std::pair<const char*, const char*> cases[] = {{R"("{\"a\": 1}")", R"({"a":1})"},
                                                       {R"("{\"a\": \"b")", R"("{\"a\": \"b")"},
                                                       {R"("[1, 2]")", R"("[1, 2]")"},
                                                       {"[1, 2]", R"("[1,2]")"},
                                                       {R"(" ")", "{}"},
                                                       {"null", "{}"}};
  for (const auto& [given, kept] : cases) {
    const std::string call = cat(R"({"name":"f","arguments":)", given, "}");
    const std::string expected =
        cat(kAssistant, R"("content":"","tool_calls":[{"type":"function","function":)",
            R"({"name":"f","arguments":)", kept, "}}]");
    CHECK(read(cat(kAssistant, R"("tool_calls":[{"function":)", call, "}]")) == expected);
    CHECK(read(cat(kAssistant, R"("function_call":)", call)) == expected);
  }
}

TEST(messages_of_tools_may_have_the_old_role_and_any_content) {
  CHECK(read(R"("role":"function","name":"f","content":null)") ==
        R"("role":"tool","content":"","name":"f")");
  CHECK(read(R"("role":"tool","tool_name":"f","content":{"a":1},"tool_calls":[])") ==
        R"("role":"tool","content":"{\"a\":1}","name":"f")");
}

TEST(messages_out_of_turn_are_repaired_for_a_file_of_format_1) {
  Toy toy(kChatModel);
  const std::string prompt = prompt_of(toy, R"({"max_tokens":0,"messages":[
      {"role":"assistant","content":"A"},{"role":"user","content":"B"},
      {"role":"system","content":"C"},{"role":"user","content":"D"}]})");
  CHECK(prompt.find("AB\n\nC\n\nD") != prompt.npos);
}

TEST(messages_may_end_with_a_begun_reply) {
  Toy toy(kChatModel);
  const std::string prompt = prompt_of(toy, R"({"continue_final_message":true,"messages":[
      {"role":"user","content":"A"},{"role":"assistant","content":"It is"}],"max_tokens":0})");
  CHECK(prompt.substr(prompt.size() - 5) == "It is");
  CHECK_FAILS(kInvalidArgument, "last message is not the assistant's",
              ask(toy, asking("A", R"("continue_final_message":true)")));
}

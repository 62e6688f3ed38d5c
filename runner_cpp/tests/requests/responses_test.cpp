#include "check.h"
#include "requests.h"
#include "responses/response.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

ResponsesRequest translate(const std::string& keys) {
  return ResponsesRequest::read(Json::parse(cat(R"({"input":"a",)", keys, "}")));
}

Json chunk(const std::string& delta) {
  return Json::parse(
      cat(R"({"id":"chatcmpl-1","created":2,"model":"m","choices":[{"delta":)", delta, "}]}"));
}

}  // namespace

TEST(the_items_of_one_reply_become_one_message) {
  const ResponsesRequest request = translate(R"("instructions": "s", "input": [
      {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]},
      {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "c"}]},
      {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
      {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "d"}]},
      {"type": "function_call", "call_id": "2", "name": "g", "arguments": "{"},
      {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "e"}]},
      {"type": "reasoning", "summary": [], "encrypted_content": "x"}, {"id": "rs_2"}])");
  CHECK(request.chat.text() ==
        R"({"messages":[{"role":"system","content":"s"},{"role":"user","content":"a\nb"},)"
        R"({"role":"assistant","content":"d","reasoning_content":"c","tool_calls":[)"
        R"({"id":"1","type":"function","function":{"name":"f","arguments":"{}"}},)"
        R"({"id":"2","type":"function","function":{"name":"g","arguments":"{"}}]},)"
        R"({"role":"tool","content":"e","tool_call_id":"1"}]})");
  CHECK(request.ignored_keys.places() ==
        std::vector<std::string>{"input[].encrypted_content", "input[].id"});
}

TEST(a_responses_tools_and_format_reach_the_rules) {
  const ResponsesRequest request = translate(R"("max_output_tokens": 7, "background": false,
      "tools": [{"type": "web_search"}, {"type": "function", "name": "f", "strict": true},
                {"type": "function", "name": "g", "parameters": null}],
      "tool_choice": {"type": "allowed_tools", "mode": "required",
                      "tools": [{"type": "web_search"}, {"type": "function", "name": "f"}]},
      "text": {"format": {"type": "json_schema", "name": "n", "schema": {"enum": [1]}, "strict": true}})");
  const ChatRequest chat = ChatRequest::read(request.chat, {});
  const ReplyRules& rules = chat.rules;
  CHECK(chat.max_tokens == 7 && chat.tools.array().size() == 2);
  CHECK(rules.tool_choice == ReplyRules::ToolChoice::kRequired);
  CHECK(rules.tools.size() == 1 && rules.tools[0].name == "f" && rules.tools[0].strict);
  CHECK(rules.schema.text() == R"({"enum":[1]})" && rules.strict);
  CHECK(request.ignored_keys.places() == std::vector<std::string>{"tools[].web_search"});
}

TEST(what_a_response_cannot_do_is_refused_by_name) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("previous_response_id":"r")", "'previous_response_id' is not supported"},
      {R"("conversation":"c")", "'conversation' is not supported"},
      {R"("prompt":{"id":"p"})", "'prompt' is not supported"},
      {R"("background":true)", "'background' is not supported"},
      {R"("n":2)", "'n' is not supported"},
      {R"("input":[])", "'input' is empty"},
      {R"("input":[1])", "'input[0]' is not a JSON object"},
      {R"("input":[{"id":"msg_1"}])", "'input[0]' is an item_reference"},
      {R"("input":[{"type":"web_search_call"}])", "'input[0].type' is 'web_search_call'"},
      {R"("input":[{"role":"tool","content":""}])", "'input[0].role' is 'tool'"},
      {R"("input":[{"role":"user","content":[{"type":"input_image","image_url":"x"}]}])",
       "'input[0].content[0].type' is 'input_image'"},
      {R"("tools":[{"type":"function"}])", "'tools[0].name' is missing"},
      {R"("tools":[{"type":"web_search"}],"tool_choice":"required")", "only built-in tools"},
      {R"("tool_choice":{"type":"file_search"})", "'tool_choice.type' is 'file_search'"},
      {R"("text":{"format":{"type":"json_schema"}})", "'text.format.schema' is missing"},
  };
  for (const auto& each : cases) CHECK_FAILS(kInvalidArgument, each.second, translate(each.first));
}

TEST(a_chunk_may_end_a_call_and_begin_text_and_another_call) {
  const ResponsesRequest request = translate(R"("model":"m")");
  std::string items;
  Response response(request, [&](const std::string& text) {
    const Json event = Json::parse(text);
    if (event["type"].string() != "response.output_item.done") return true;
    const Json& item = event["item"];
    items +=
        (item.find("content") ? item["content"].array()[0]["text"] : item["arguments"]).string();
    items += ";";
    return true;
  });
  response.add(
      chunk(R"({"tool_calls":[{"index":0,"id":"1","function":{"name":"f","arguments":"{"}}]})"));
  response.add(chunk(R"({"content":"a","tool_calls":[{"index":0,"function":{"arguments":"}"}},
      {"index":1,"id":"2","function":{"name":"f"}},{"index":1,"function":{"arguments":"["}}]})"));
  response.add(chunk(R"({"content":"b"})"));
  CHECK(items == "{};a;[;");
}

TEST(a_callback_cancels_a_response) {
  Toy toy(kChatModel);
  int deltas = 0, later = 0;
  const Json reply =
      ask(toy, R"({"input":"a","max_output_tokens":12})", [&](const std::string& event) {
        later += deltas;
        deltas += Json::parse(event).find("delta") != nullptr;
        return deltas == 0;
      });
  CHECK(deltas == 1 && later == 0 && reply["status"].string() == "cancelled");
}

TEST(counting_gives_the_usage_and_leaves_the_cache) {
  Toy toy(kChatModel);
  const int used = ask(toy, asking("hello"))["usage"]["prompt_tokens"].integer();
  const std::string before = saved(toy);
  const auto count = [&](const std::string& keys) {
    return ask(toy, cat(R"({"endpoint":"tokenize","user":"other",)", keys, "}"));
  };
  CHECK(count(R"("messages":[{"role":"user","content":"hello"}])")["count"].integer() == used);
  CHECK(count(R"("input":"hello")")["count"].integer() == used);
  CHECK(count(R"("content":"hi")")["tokens"].text() == "[104,105]");
  const Json large = count(cat(R"("input":")", std::string(500, 'x'), '"'));
  CHECK(large["count"].integer() > 500 && large["max_model_len"].integer() == 128);
  CHECK(saved(toy) == before);
  CHECK_FAILS(kInvalidArgument, "'prompt' is not a string", count(R"("prompt":[1])"));
  CHECK_FAILS(kInvalidArgument, "'endpoint' is 'x'", ask(toy, R"({"endpoint":"x"})"));
}

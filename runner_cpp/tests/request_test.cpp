#include "openai/request.h"

#include "check.h"
#include "openai/completion.h"
#include "requests.h"
#include "text/sample.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

ChatRequest parse(const std::string& text, const qnn_llama_sampling& defaults) {
  return ChatRequest::read(parse_request(text), defaults);
}

// The reply of a model that wants to write `text`, as far as the request's masks let it.
Json constrained(const std::string& keys, const ToolFormat& format, const std::string& text) {
  const Toy toy(kChatModel);
  const Model& model = toy.session.model();
  ChatRequest request = parse(asking("", keys), {});
  request.rules.tool_format = format;
  Constraint constraint(*model.tokenizer, model.manifest.vocab_size, model.manifest.stop_ids);
  constraint.start(request.rules);
  Completion completion(model, request, {}, {});
  qnn_llama_reply reply{};
  reply.stop_reason = QNN_LLAMA_STOP_ID;
  for (const uint8_t byte : text) {
    if (const TokenMask* mask = constraint.allowed(); mask && !mask->allows(byte)) {
      reply.stop_reason = QNN_LLAMA_STOP_MAX_TOKENS;
      break;
    }
    constraint.accept(byte);
    if (!completion.add({byte, ""})) break;
  }
  return Json::parse(completion.finish(reply));
}

const ToolFormat kBareCalls{"", "", "parameters", false};
const ToolFormat kMarkedCalls{"<call>", "</call>", "parameters", true};
const std::string kCountTool = R"("tools":[{"function":{"name":"f","parameters":)"
                               R"({"properties":{"n":{"type":"integer"}},"required":["n"]}}}])";
const std::string kAnyObject = R"("response_format":{"type":"json_object"})";

}  // namespace

TEST(messages_become_what_a_template_takes) {
  const ChatRequest request = parse(R"({"seed": 18446744073709551615, "messages": [
      {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": null, "refusal": null, "annotations": [], "tool_calls": [
        {"id": "1", "index": 0, "function": {"name": "f", "arguments": "{\"x\": 1.0}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "c"},
      {"role": "assistant", "content": "d", "reasoning_content": "e", "tool_calls": []}],
    "tools": [], "stop": "x", "n": 1, "top_p": null, "max_tokens": 1, "max_completion_tokens": 2})",
                                    {1, 2, 0.5f, 0, 1, 0});
  CHECK(request.messages.text() ==
        R"([{"role":"system","content":"a\nb"},{"role":"assistant","content":"","tool_calls":)"
        R"([{"id":"1","type":"function","function":{"name":"f","arguments":{"x":1.0}}}]},)"
        R"({"role":"tool","content":"c","tool_call_id":"1"},)"
        R"({"role":"assistant","content":"d","reasoning_content":"e"}])");
  CHECK(request.tools.is_null() && request.stops == std::vector<std::string>{"x"});
  CHECK(request.sampling.seed == UINT64_MAX && request.sampling.top_p == 0.5f);
  CHECK(request.max_tokens == 2);
}

TEST(what_cannot_be_honoured_is_refused_by_name) {
  const auto in_message = [](const char* keys) { return cat(R"("messages":[{)", keys, "}]"); };
  const std::string tool = R"({"type":"function","function":{"name":"f"}})";
  const std::pair<std::string, const char*> cases[] = {
      {R"("n":2)", "'n' is not supported"},
      {R"("logit_bias":{"1":2})", "'logit_bias' is not supported"},
      {R"("temprature":null)", "'temprature' is an unknown key"},
      {R"("temperature":"1")", "'temperature' is not a number"},
      {R"("top_p":2)", "'top_p' is 2"},
      {R"("max_tokens":1.5)", "'max_tokens' is not a whole"},
      {R"("presence_penalty":3)", "'presence_penalty' is 3"},
      {R"("seed":1e3)", "'seed'"},
      {R"("stop":[""])", "'stop'"},
      {R"("top_logprobs":2)", "needs logprobs"},
      {R"("chat_template_kwargs":{"x":1})", "'chat_template_kwargs.x'"},
      {R"("response_format":{"type":"xml"})", "'response_format.type' is 'xml'"},
      {R"("response_format":{"type":"json_schema","json_schema":{}})", "schema.schema' is missing"},
      {R"("tool_choice":"required")", "'tool_choice' requires a call"},
      {R"("tool_choice":)" + tool, "'tool_choice' names 'f'"},
      {cat(R"("tools":[)", tool, ",", tool, "]"), "'tools[1].function.name'"},
      {R"("messages":[])", "'messages' is empty"},
      {in_message(R"("role":"robot")"), "'messages[0].role' is 'robot'"},
      {in_message(R"("role":"user")"), "'messages[0].content' is missing"},
      {in_message(R"("role":"user","content":[{"type":"image_url","image_url":{}}])"),
       "'messages[0].content[0].image_url' is not supported"},
      {in_message(R"("role":"user","content":"","tool_calls":[])"), "whose role is assistant"},
      {in_message(R"("role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"{"}}])"),
       "'messages[0].tool_calls[0].function.arguments' holds invalid JSON"},
      {R"("user":)" + std::string(99, '['), "nested too deeply"},
  };
  for (const auto& each : cases) {
    CHECK_FAILS(kInvalidArgument, each.second, parse(asking("", each.first), {}));
  }
  CHECK_FAILS(kTooLong, "4 MiB", parse(std::string((4 << 20) + 1, ' '), {}));
  Toy base;
  CHECK_FAILS(kInvalidArgument, "base model", ask(base, asking("a")));
}

TEST(marks_may_be_control_tokens_and_stop_strings_spare_the_reasoning) {
  const Toy toy(kChatModel);
  ChatRequest request = parse(
      asking(
          "",
          R"("stop":"!?","tools":[{"function":{"name":"f"}}],"stream_options":{"include_usage":true})"),
      {});
  request.rules.thinking = {"<think>", "<end>"};
  request.rules.tool_format = {"[", "]", "arguments", true};
  std::vector<Json> chunks;
  Completion completion(toy.session.model(), request, {}, [&](const std::string& json) {
    chunks.push_back(Json::parse(json));
    return true;
  });
  const std::string call = R"([{"name":"f","arguments":{"x":"!?"}}])", rest = call + call + "é!b!";
  Ids ids = {sample::kThink, '!', '?', sample::kEnd};
  for (const unsigned char byte : rest) ids.push_back(byte);
  for (const int32_t id : ids) CHECK(completion.add({id, ""}));
  CHECK(!completion.add({'?', ""}));

  const Json reply = Json::parse(completion.finish({}));
  const Json& message = choice(reply)["message"];
  const std::vector<Json>& calls = message["tool_calls"].array();
  CHECK(content(reply) == "é!b" && message["reasoning_content"].string() == "!?");
  CHECK(reason(reply) == "tool_calls" && calls.size() == 2);
  CHECK(calls[0]["id"].string() != calls[1]["id"].string());
  CHECK(calls[1]["function"]["arguments"].string() == R"({"x":"!?"})");
  CHECK(choice(chunks[3])["delta"]["tool_calls"].array()[0]["index"].integer() == 1);
  CHECK(chunks.back()["usage"]["completion_tokens_details"]["reasoning_tokens"].integer() == 4);
}

TEST(a_request_gets_the_reply_of_a_turn_and_leaves_the_turns_alone) {
  qnn_llama_options options{};
  options.system_prompt = "RULES";
  Toy toy(kChatModel, options), untouched(kChatModel, options);
  const std::string first = toy.say("ONE", 12);
  CHECK(content(ask(toy, asking("ONE"))) == first);
  CHECK(content(ask(toy, asking("OTHER"))) != first);
  CHECK_FAILS(kTooLong, "holds 128", ask(toy, asking(std::string(200, 'X'))));
  untouched.say("ONE", 12);
  CHECK(toy.say("TWO", 5) == untouched.say("TWO", 5) && saved(toy) == saved(untouched));
}

TEST(a_request_ends_for_each_reason) {
  Toy toy(kChatModel);
  const Json whole = ask(toy, asking("A", R"("model":"m")"));
  CHECK(reason(whole) == "length" && whole["usage"]["total_tokens"].integer() == 128);
  const std::string text = content(whole), stop = text.substr(8, 3);
  const Json stopped = ask(toy, asking("A", cat(R"("stop":")", stop, R"(")")));
  CHECK(reason(stopped) == "stop" && content(stopped) == text.substr(0, text.find(stop)));
  int chunks = 0;
  const Json refused = ask(toy, asking("A"), [&](const std::string&) { return ++chunks < 2; });
  CHECK(reason(refused) == "cancelled" && chunks == 2 && content(refused) == text.substr(0, 2));
  toy.session.cancel();
  CHECK(reason(ask(toy, asking("A"))) == "cancelled" && reason(ask(toy, asking("A"))) == "length");
}

TEST(a_call_without_marks_fits_its_tool_beside_a_response_format) {
  const auto reply = [](const std::string& text) {
    return constrained(kCountTool + "," + kAnyObject, kBareCalls, text);
  };
  CHECK(reason(reply(R"({"name": "f", "parameters": {"n": 1}})")) == "tool_calls");
  // The masks stop these where they leave the tool's schema.
  CHECK(content(reply(R"({"name":"f","parameters":{"n":"x"}})")) ==
        R"({"name":"f","parameters":{"n":)");
  CHECK(content(reply(R"({"name":"f","parameters":{}})")) == R"({"name":"f","parameters":{)");
  for (const char* text : {R"({"parameters":{"n":"x"},"name":"f"})",
                           R"({"type":"function","name":"f","parameters":{}})",
                           R"({"name":"f","type":"function","parameters":{}})",
                           R"({"name":"g","parameters":{}})", R"({"name":"f","age":3})"}) {
    CHECK(reason(reply(text)) == "stop" && content(reply(text)) == text);
  }
}

TEST(a_stop_string_cuts_no_json) {
  const std::string json = "{\n\"a\": \"<call>x\"\n}", stop = R"("stop":["\n","x","}",":"],)";
  for (const ToolFormat& format : {kBareCalls, kMarkedCalls}) {
    for (const std::string& tools : {std::string(), "," + kCountTool}) {
      const Json reply = constrained(stop + kAnyObject + tools, format, json);
      CHECK(content(reply) == json && reason(reply) == "stop");
    }
    const std::string begun = format.open + R"({"name":"f","parameters":{"n":)";
    const Json cut = constrained(stop + kCountTool, format, begun + "?");
    CHECK(content(cut) == begun && reason(cut) == "length");
  }
}

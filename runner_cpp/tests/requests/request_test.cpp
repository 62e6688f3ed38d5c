#include "openai/request.h"

#include "check.h"
#include "openai/completion.h"
#include "requests.h"
#include "text/sample.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

ChatRequest parse(const std::string& text, const qnn_llama_sampling& defaults) {
  return ChatRequest::read(parse_request(text), {defaults, 300});
}

// The reply of a model that wants to write `text`, as far as the request's masks let it.
Json constrained(const std::string& keys, const ToolFormat& format, const std::string& text) {
  const Toy toy(kChatModel);
  const Model& model = toy.session.model();
  ChatRequest request = parse(asking("", keys), {});
  request.rules.tool_format = format;
  Constraint constraint(*model.tokenizer, model.manifest.vocab_size, model.manifest.stop_ids);
  constraint.start(request.rules);
  Completion completion(model, request, {}, 1000, constraint.calls(), {});
  completion.next_choice();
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
  completion.end(reply);
  return Json::parse(completion.finish({}));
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

TEST(other_servers_spellings_are_honoured) {
  const auto read = [](const char* keys) { return parse(asking("", keys), {1, 5, 1, 0, 1, 77}); };
  for (const char* keys : {R"("max_tokens":-1)", R"("n_predict":-2,"max_tokens":3)",
                           R"("options":{"num_predict":-1},"max_tokens":3)"}) {
    CHECK(read(keys).max_tokens == -1);
  }
  CHECK(read(R"("max_new_tokens":7)").max_tokens == 7);
  CHECK(read(R"("repeat_penalty":1.5)").sampling.repetition_penalty == 1.5f);
  const ChatRequest request = read(
      R"("top_k":-1,"seed":-1,"temperature":2,"options":{"temperature":0.25,"stop":["a",""]})");
  CHECK(request.sampling.top_k == 0 && request.sampling.seed == 77);
  CHECK(request.sampling.temperature == 0.25f && request.stops == std::vector<std::string>{"a"});
  CHECK(request.ignored_keys.places().empty());
  for (const char* keys :
       {R"("format":{"type":"null"})", R"("guided_json":"{\"type\":\"null\"}")",
        R"("structured_outputs":{"json":{"type":"null"}})",
        R"("response_format":{"type":"json_object","schema":{"type":"null"}})"}) {
    CHECK(read(keys).rules.schema.text() == R"({"type":"null"})");
  }
  CHECK(read(R"("format":"json")").rules.content == ReplyRules::Content::kJsonObject);
  const ChatRequest some = read(
      R"("tools":[{"function":{"name":"f","strict":null}},{"function":{"name":"g"}}],"tool_choice":)"
      R"({"type":"allowed_tools","allowed_tools":{"mode":"required","tools":[{"name":"g"}]}})");
  CHECK(some.tools.text() == R"([{"function":{"name":"f"}},{"function":{"name":"g"}}])");
  CHECK(some.rules.tools.size() == 1 && some.rules.tools[0].name == "g");
  CHECK(some.rules.tool_choice == ReplyRules::ToolChoice::kRequired);
}

TEST(what_changes_no_answer_is_not_refused) {
  for (const char* keys :
       {R"("reasoning_effort":"")", R"("max_completion_tokens":1e12)", R"("logprobs":0)",
        R"("tool_choice":"")", R"("tool_choice":{"type":"auto"})", R"("function_call":"auto")",
        R"("response_format":{})", R"("modalities":[])", R"("guided_choice":[])"}) {
    const ChatRequest request = parse(asking("", keys), {});
    CHECK(!request.thinking && !request.top_logprobs && request.max_tokens == -1);
  }
  const ChatRequest request = parse(R"({"seed":42.0,"logit_bias":{"1":-1e9},"messages":[
      {"role":"user","content":null},{"role":"tool","content":[{"type":"port","at":1}]}]})",
                                    {});
  CHECK(request.sampling.seed == 42 && request.penalties.biases[0].nats == -100);
  CHECK(request.messages.array()[1]["content"].string() == R"([{"type":"port","at":1}])");
}

TEST(each_spelling_of_thinking_gives_a_switch_and_a_budget) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("reasoning_effort":"none")", "off"},
      {R"("enable_thinking":false,"reasoning_effort":"high")", "off"},
      {R"("think":false)", "off"},
      {R"("reasoning_effort":"Disable")", "off"},
      {R"("reasoning":{"enabled":false})", "off"},
      {R"("thinking":{"type":"disabled"})", "off"},
      {R"("reasoning_budget":0)", "off"},
      {R"("chat_template_kwargs":{"enable_thinking":false})", "off"},
      {R"("reasoning_effort":"low")", "on 256"},
      {R"("reasoning":{"effort":"high","summary":"auto"})", "on -1"},
      {R"("reasoning_effort":"low","reasoning_budget":9)", "on 9"},
      {R"("thinking":{"type":"enabled","budget_tokens":9})", "on 9"},
      {R"("reasoning":{"max_tokens":9})", "on 9"},
      {R"("enable_thinking":true,"reasoning_effort":"none")", "on -1"},
      {R"("reasoning_budget":-1)", "unset"},
      {R"("reasoning":{"effort":null})", "unset"},
  };
  for (const auto& [keys, expected] : cases) {
    const ChatRequest request = parse(asking("", keys), {});
    CHECK((!request.thinking   ? "unset"
           : *request.thinking ? cat("on ", request.thinking_budget)
                               : "off") == expected);
  }
}

TEST(unknown_keys_are_listed_once_and_nulls_not_at_all) {
  const ChatRequest request = parse(R"({"cache_prompt":true,"other":null,"options":{"num_ctx":9},
      "messages":[{"role":"user","content":"","sender":1},{"role":"user","content":"","sender":2}]})",
                                    {});
  CHECK(request.ignored_keys.places() ==
        std::vector<std::string>{"cache_prompt", "messages[].sender", "options.num_ctx"});
}

TEST(what_cannot_be_honoured_is_refused_by_name) {
  const auto in_message = [](const char* keys) { return cat(R"("messages":[{)", keys, "}]"); };
  const std::string tool = R"({"type":"function","function":{"name":"f"}})";
  const std::pair<std::string, const char*> cases[] = {
      {R"("n":0)", "'n' is 0"},
      {R"("logit_bias":{"300":2})", "'logit_bias' names '300', which is no token id"},
      {R"("logit_bias":{"1":"2"})", "'logit_bias.1' is not a number"},
      {R"("logit_bias":[1])", "'logit_bias' is not an object"},
      {R"("audio":{})", "'audio' is not supported"},
      {R"("guided_regex":"a")", "'guided_regex' is not supported"},
      {R"("reasoning":{"effort":"some"})", "'reasoning.effort' is 'some'"},
      {R"("options":{"top_p":2})", "'options.top_p' is 2"},
      {R"("truncation":"yes")", "'truncation' is 'yes'"},
      {in_message(R"("role":"user","content":"","images":["aGk="])"), "images' is not supported"},
      {R"("temperature":"1")", "'temperature' is not a number"},
      {R"("top_p":2)", "'top_p' is 2"},
      {R"("max_tokens":1.5)", "'max_tokens' is not a whole"},
      {R"("presence_penalty":3)", "'presence_penalty' is 3"},
      {R"("seed":1e3)", "'seed'"},
      {R"("stop":[1])", "'stop'"},
      {R"("top_logprobs":2)", "needs logprobs"},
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
      {in_message(R"("role":"user","content":"","tool_calls":[{}])"), "whose role is assistant"},
      {in_message(R"("role":"assistant","tool_calls":[{"function":{"arguments":"{}"}}])"),
       "'messages[0].tool_calls[0].function.name' is missing"},
      {R"("user":)" + std::string(99, '['), "nested too deeply"},
  };
  for (const auto& each : cases) {
    CHECK_FAILS(kInvalidArgument, each.second, parse(asking("", each.first), {}));
  }
  CHECK_FAILS(kTooLong, "4 MiB", parse(std::string((4 << 20) + 1, ' '), {}));
  Toy toy(kChatModel), base;
  CHECK_FAILS(kInvalidArgument, "would not answer",
              ask(toy, asking("a", R"("add_generation_prompt":false)")));
  CHECK_FAILS(kInvalidArgument, "base model", ask(base, asking("a")));
}

TEST(marks_may_be_control_tokens_and_stop_strings_spare_the_reasoning) {
  const Toy toy(kChatModel);
  ChatRequest request = parse(
      asking(
          "",
          R"("stop":"!?","tools":[{"function":{"name":"f","parameters":{"properties":{"x":{}}}}}],)"
          R"("stream":true,"stream_options":{"include_usage":true})"),
      {});
  request.rules.thinking = {"<think>", "<end>"};
  request.rules.tool_format = {"[", "]", "arguments", true};
  std::vector<Json> chunks;
  const Model& model = toy.session.model();
  Constraint constraint(*model.tokenizer, model.manifest.vocab_size, model.manifest.stop_ids);
  constraint.start(request.rules);
  Completion completion(model, request, {}, 1000, constraint.calls(), [&](const std::string& json) {
    chunks.push_back(Json::parse(json));
    return true;
  });
  completion.next_choice();
  const std::string call = R"([{"name":"f","arguments":{"x":"!?"}}])", rest = call + call + "é!b!";
  Ids ids = {sample::kThink, '!', '?', sample::kEnd};
  for (const unsigned char byte : rest) ids.push_back(byte);
  for (const int32_t id : ids) CHECK(completion.add({id, ""}));
  CHECK(!completion.add({'?', ""}));

  completion.end({});
  const Json reply = Json::parse(completion.finish({}));
  const Json& message = choice(reply)["message"];
  const std::vector<Json>& calls = message["tool_calls"].array();
  CHECK(content(reply) == "é!b" && message["reasoning_content"].string() == "!?");
  CHECK(reason(reply) == "tool_calls" && calls.size() == 2);
  CHECK(calls[0]["id"].string() != calls[1]["id"].string());
  CHECK(calls[1]["function"]["arguments"].string() == R"({"x":"!?"})");
  std::string streamed[2];
  for (const Json& chunk : chunks) {
    const Json* parts = chunk.find("usage") ? nullptr : choice(chunk)["delta"].find("tool_calls");
    if (!parts) continue;
    const Json& part = parts->array().at(0);
    std::string& arguments = streamed[part["index"].integer(0, 1)];
    CHECK(arguments.empty() == (part.find("id") && part["function"].find("name")));
    arguments += part["function"]["arguments"].string() + " ";
  }
  CHECK(streamed[0] == R"({ " x " : " ! ? " } )" && streamed[1] == streamed[0]);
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
  const Json refused = ask(toy, asking("A"), [&](const std::string&) { return ++chunks < 3; });
  CHECK(reason(refused) == "cancelled" && chunks == 3 && content(refused) == text.substr(0, 2));
  toy.session.cancel();
  CHECK(reason(ask(toy, asking("A"))) == "cancelled" && reason(ask(toy, asking("A"))) == "length");
}

TEST(a_stream_begins_before_the_prompt_is_read_unless_that_is_refused) {
  Toy toy(kChatModel);
  std::string first;
  const ChunkCallback leave = [&](const std::string& json) { return first = json, false; };
  CHECK_FAILS(kTooLong, "holds 128", ask(toy, asking(std::string(200, 'X')), leave));
  CHECK(first.empty() && reason(ask(toy, asking("A"), leave)) == "cancelled");
  CHECK(choice(Json::parse(first))["delta"].text() == R"({"role":"assistant","content":""})");
  CHECK(toy.program->runs("step_16_128") + toy.program->runs("step_4_128") == 0);
}

TEST(each_choice_is_the_reply_of_its_own_seed) {
  Toy toy(kChatModel);
  const std::string keys = R"("max_tokens":6,"temperature":50,"seed":)";
  const Json reply = ask(toy, asking("A", keys + R"(7,"n":3)"));
  for (const int index : {0, 1, 2}) {
    const Json& each = reply["choices"].array().at(index);
    const Json alone = ask(toy, asking("A", cat(keys, 7 + index)));
    CHECK(each["index"].integer() == index);
    CHECK(each["message"].text() == choice(alone)["message"].text());
    CHECK((content(alone) == content(reply)) == (index == 0));
    CHECK(reply["usage"]["prompt_tokens"].text() == alone["usage"]["prompt_tokens"].text());
  }
  CHECK(reply["usage"]["completion_tokens"].integer() == 18);
  CHECK(reply["timings"]["predicted_n"].integer() == 18);
  const Json texts = ask(toy, R"({"prompt":["c","dd"],"n":2,"max_tokens":2,"temperature":0})");
  const std::vector<Json>& all = texts["choices"].array();
  CHECK(all.size() == 4 && all[2]["text"].text() == all[3]["text"].text());
  CHECK(texts["usage"]["prompt_tokens"].integer() == 3);
}

TEST(a_bias_forces_or_bans_a_token) {
  Toy toy(kChatModel);
  const auto biased = [&](const std::string& biases) {
    return content(ask(toy, asking("A", R"("max_tokens":4,"logit_bias":)" + biases)));
  };
  CHECK(biased(R"({"90":100})") == "ZZZZ" && biased(R"({"90":99,"89":100})") == "YYYY");
  const int first = biased("{}")[0];
  CHECK(biased(cat("{\"", first, "\":-100}")).find(first) == std::string::npos);
  CHECK(biased(cat("[[", first, ",false]]")).find(first) == std::string::npos);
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

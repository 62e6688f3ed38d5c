#include "openai/request.h"

#include <cstdlib>
#include <ctime>

#include "base/bytes.h"
#include "base/xxh64.h"
#include "check.h"
#include "openai/completion.h"
#include "text/sample.h"
#include "toy_model.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

const Spec kChatModel{{{1, 128, 128}, {4, 128, 128}, {16, 128, 112}}, {1, 4}, /*chat=*/true};

std::string asking(const std::string& text, const std::string& more = R"("max_tokens":12)") {
  return cat(R"({"messages":[{"role":"user","content":")", text, R"("}],)", more, "}");
}

ChatRequest parse(const std::string& text, const qnn_llama_sampling& defaults) {
  return ChatRequest::read(parse_request(text), defaults);
}

Json ask(Toy& toy, const std::string& request, const ChunkCallback& on_chunk = {}) {
  return Json::parse(toy.session.complete(request, on_chunk));
}

const Json& choice(const Json& reply) { return reply["choices"].array().at(0); }
std::string content(const Json& reply) { return choice(reply)["message"]["content"].string(); }
std::string reason(const Json& reply) { return choice(reply)["finish_reason"].string(); }
int cached(const Json& reply) {
  return reply["usage"]["prompt_tokens_details"]["cached_tokens"].integer();
}

std::string saved(Toy& toy) {
  toy.session.save(test::temporary("saved"));
  return test::read_file(test::temporary("saved"));
}

const std::string kRules(30, 'R');

std::string instructed(const std::string& text, const std::string& labels = R"("user":null)",
                       const std::string& rules = kRules) {
  return cat(R"({"messages":[{"role":"system","content":")", rules,
             R"("},{"role":"user","content":")", text, R"("}],"max_tokens":30,)", labels, "}");
}

// All that a reply shows of the work that it took.
std::string effort(const Json& reply) {
  return cat(cached(reply), " ", reply["runner"]["decode_steps"].text(), " ",
             reply["runner"]["verify_steps"].text());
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

// Sets the local time zone for as long as it lives. At any moment, these two have different dates.
class Zone {
 public:
  static constexpr const char *kBehind = "AAA+12", *kAhead = "BBB-14";

  explicit Zone(const char* name) {
    if (const char* before = std::getenv("TZ")) before_ = before;
    setenv("TZ", name, 1);
    tzset();
  }
  ~Zone() {
    before_ ? setenv("TZ", before_->c_str(), 1) : unsetenv("TZ");
    tzset();
  }

 private:
  std::optional<std::string> before_;
};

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

TEST(a_save_holds_the_latest_request_and_no_other) {
  const std::string shared(40, 'R');
  const auto after = [&](const char* secret, bool reset) {
    Toy toy(kChatModel);
    ask(toy, asking(shared + secret));
    reset ? toy.session.reset() : void(ask(toy, asking(shared + "LATEST")));
    return saved(toy);
  };
  CHECK(after("SECRET", true) == after("OTHER WORDS", true));
  CHECK(after("SECRET", false) == after("OTHER WORDS", false));
  Toy restored(kChatModel), fresh(kChatModel);
  restored.session.restore(test::temporary("saved"));
  const Json reply = ask(restored, asking(shared + "NEXT"));
  CHECK(cached(reply) == 41 && content(reply) == content(ask(fresh, asking(shared + "NEXT"))));
}

TEST(only_the_same_client_can_tell_a_right_guess_from_a_wrong_one) {
  const std::string ann = R"("user":"ann","prompt_cache_key":"k")", right = "MY PIN IS 1234";
  for (const bool through_a_save : {false, true}) {
    const auto guess = [&](const std::string& secret, const std::string& labels) {
      Toy toy(kChatModel), restored(kChatModel);
      ask(toy, instructed(secret, ann));
      if (through_a_save) restored.session.restore(test::write_file("copy", saved(toy)));
      return ask(through_a_save ? restored : toy, instructed(right, labels));
    };
    for (const std::string& other :
         {cat(R"("user":"bob","prompt_cache_key":"k")"), cat(R"("user":"ann")"),
          cat(R"("user":"annk")"), cat(R"("user":null)"), ann + R"(,"safety_identifier":"s")"}) {
      const Json reply = guess(right, other);
      CHECK(effort(reply) == effort(guess("SOMETHING ELSE", other)));
      CHECK(cached(reply) > int(kRules.size()) && content(reply) == content(guess(right, ann)));
    }
    const Json own = guess(right, ann);
    CHECK(cached(own) == own["usage"]["prompt_tokens"].integer() - 1);
  }
}

TEST(turns_and_requests_share_only_the_system_prompt) {
  qnn_llama_options options{};
  options.system_prompt = kRules.c_str();
  const auto after_turn = [&](const char* secret) {
    Toy toy(kChatModel, options);
    toy.say(secret, 30);
    return ask(toy, instructed("SECRET"));
  };
  CHECK(effort(after_turn("SECRET")) == effort(after_turn("OTHERS")));
  CHECK(cached(after_turn("SECRET")) > int(kRules.size()));

  const auto after_request = [&](const char* secret) {
    Toy toy(kChatModel, options);
    ask(toy, instructed(secret));
    toy.say("SECRET", 30);
    return std::pair(toy.reply.cached_tokens, toy.reply.decode_steps);
  };
  CHECK(after_request("SECRET") == after_request("OTHERS"));
  CHECK(after_request("SECRET").first > int(kRules.size()));
}

TEST(a_text_request_cannot_guess_at_a_chat_request) {
  Toy toy(kChatModel);
  const Json secret = ask(toy, instructed("MY PIN IS 1234", R"("user":"ann")"));
  const Json guess = ask(toy, cat(R"({"prompt":)", secret["runner"]["prompt_ids"].text(), "}"));
  CHECK(cached(guess) < secret["usage"]["prompt_tokens"].integer() - 14);
}

TEST(what_is_refused_or_makes_no_turn_leaves_the_cache_to_its_client) {
  Toy toy(kChatModel);
  const std::string request = instructed("HELLO", R"("user":"ann")");
  const int size = ask(toy, request)["usage"]["prompt_tokens"].integer();
  CHECK_FAILS(kTooLong, "holds 128", ask(toy, asking(std::string(200, 'X'))));
  toy.request.no_turn = 1;
  toy.say("ASIDE", 3);
  CHECK(cached(ask(toy, request)) == size - 1);
}

TEST(a_save_of_an_earlier_runner_keeps_its_request) {
  Toy toy(kChatModel), restored(kChatModel);
  const Json first = ask(toy, instructed("HELLO"));
  std::string file = saved(toy);
  const size_t size = load<uint32_t>(file.data() + 12);
  Json json = Json::parse(file.substr(24, size));
  json.erase("request");
  json.set("ids", json["cached_ids"]);
  json.set("date", Json::parse(R"({"year":2025,"month":1,"day":2})"));
  file.replace(24, size, json.text()).replace(12, 4, bytes_of<uint32_t>(json.text().size()));
  file.resize(file.size() - 8);
  restored.session.restore(test::write_file("old", cat(file, bytes_of(xxh64(file)))));
  CHECK(cached(ask(restored, instructed("HELLO"))) ==
        first["usage"]["prompt_tokens"].integer() - 1);
}

TEST(a_restored_system_prompt_keeps_its_date_and_all_else_gets_todays) {
  const auto prompt = [](const Json& reply) { return reply["runner"]["prompt_ids"].text(); };
  qnn_llama_options options{};
  options.system_prompt = kRules.c_str();
  for (const bool by_request : {true, false}) {
    std::string yesterday;
    {
      const Zone zone(Zone::kBehind);
      Toy toy(kChatModel, options);
      by_request ? void(ask(toy, instructed("", R"("max_tokens":0)"))) : void(toy.say("HI", 0));
      saved(toy);
      yesterday = prompt(ask(toy, instructed("NEXT")));
    }
    const Zone zone(Zone::kAhead);
    Toy restored(kChatModel), fresh(kChatModel);
    restored.session.restore(test::temporary("saved"));
    const Json reply = ask(restored, instructed("NEXT", R"("user":"ann")"));
    CHECK(prompt(reply) == yesterday && cached(reply) > int(kRules.size()));
    const std::string other = instructed("NEXT", R"("user":null)", "OTHER RULES");
    CHECK(prompt(ask(restored, other)) == prompt(ask(fresh, other)));
    restored.session.reset();
    const std::string today = prompt(ask(restored, instructed("NEXT")));
    CHECK(today != yesterday && today == prompt(ask(fresh, instructed("NEXT"))));
  }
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

#include "check.h"
#include "toy_model.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

const Spec kModel{{{1, 64, 64}, {8, 64, 64}}, {1, 4}};

Json ask(Toy& toy, const std::string& keys, const ChunkCallback& on_chunk = {}) {
  return Json::parse(toy.session.complete(cat("{", keys, "}"), on_chunk));
}

const Json& choice(const Json& reply, int index = 0) { return reply["choices"].array().at(index); }

std::string list(const Ids& ids) { return Json::array(ids.begin(), ids.end()).text(); }

std::string scoring(const Ids& ids, int top = 2) {
  return cat(R"("echo":true,"max_tokens":1,"logprobs":)", top, R"(,"prompt":)", list(ids));
}

}  // namespace

TEST(a_prompt_is_scored_as_if_it_had_been_drawn) {
  for (const bool rescored : {false, true}) {
    Spec spec = kModel;
    spec.rescored = rescored;
    Toy toy(spec);
    const Json drawn = ask(toy, R"("prompt":"","max_tokens":21,"logprobs":2,"temperature":0)");
    Ids ids = reference({kPrefix}, 20);
    ids.insert(ids.begin(), kPrefix);
    const Json scored = ask(toy, scoring(ids) + R"(,"temperature":0)");
    for (const char* key : {"token_logprobs", "top_logprobs"}) {
      const std::vector<Json>& found = choice(scored)["logprobs"][key].array();
      CHECK(found[0].is_null());
      CHECK(Json::array(found.begin() + 1, found.end()).text() ==
            choice(drawn)["logprobs"][key].text());
    }
  }
}

TEST(scores_that_are_reused_are_those_of_a_new_session) {
  Toy toy(kModel);
  Ids other = sequence(30);
  other[25] = other[26] = 'z';
  const std::pair<Ids, int> cases[] = {{sequence(30), 2}, {other, 2},         {other, 2},
                                       {sequence(12), 2}, {sequence(40), 2},  {sequence(40), 1},
                                       {{kPrefix}, 1},    {sequence(9, 3), 1}};
  for (const bool displaced : {false, true}) {
    for (const auto& [ids, top] : cases) {
      if (displaced) ask(toy, R"("prompt":"something else")");
      Toy fresh(kModel);
      const std::string request = scoring(ids, top) + R"(,"seed":1)";
      CHECK(choice(ask(toy, request)).text() == choice(ask(fresh, request)).text());
    }
  }
  ask(toy, scoring(sequence(30)));
  CHECK(ask(toy, scoring(other))["usage"]["prompt_tokens_details"]["cached_tokens"].integer() ==
        24);
}

TEST(each_prompt_gets_a_choice_and_the_chunks_add_up) {
  Toy toy(kModel);
  std::string texts[2], last;
  const Json reply = ask(toy,
                         R"("prompt":["éc",[195,169]],"echo":true,"logprobs":0,"max_tokens":3,)"
                         R"("temperature":0,"stream_options":{"include_usage":true})",
                         [&](const std::string& json) {
                           const Json chunk = Json::parse(last = json);
                           for (const Json& each : chunk["choices"].array()) {
                             texts[each["index"].integer()] += each["text"].string();
                           }
                           return true;
                         });
  const Ids output = reference({kPrefix, 195, 169}, 3);
  CHECK(texts[1] == "é" + std::string(output.begin(), output.end()));
  for (const int i : {0, 1}) CHECK(choice(reply, i)["text"].string() == texts[i]);
  const Json& logprobs = choice(reply, 1)["logprobs"];
  CHECK(logprobs["tokens"].array()[0].string() == R"(bytes:\xc3)");
  CHECK(logprobs["text_offset"].text() == "[0,0,1,2,3]");
  CHECK(reply["usage"]["total_tokens"].integer() == 10);
  CHECK(Json::parse(last)["usage"].text() == reply["usage"].text());
}

TEST(a_text_request_ends_for_each_reason) {
  Toy toy(kModel);
  const std::string greedy = R"("temperature":0,"prompt":["c","d"])";
  const std::string text = choice(ask(toy, greedy))["text"].string(), stop = text.substr(5, 2);
  const Json stopped = ask(toy, cat(greedy, R"(,"stop":")", stop, R"(")"));
  CHECK(text.size() == 16 && choice(stopped)["finish_reason"].string() == "stop");
  CHECK(choice(stopped)["text"].string() == text.substr(0, text.find(stop)));
  const Json left = ask(toy, greedy, [](const std::string&) { return false; });
  CHECK(left["choices"].array().size() == 1);
  CHECK(choice(left)["finish_reason"].string() == "cancelled");
}

TEST(a_bad_text_request_sends_no_chunk) {
  Toy toy(kModel);
  const auto refuse = [&](const std::string& keys) {
    ask(toy, keys, [](const std::string&) -> bool { throw std::logic_error("a chunk came"); });
  };
  CHECK_FAILS(kInvalidArgument, "from 0 to 261", refuse(R"("prompt":["a",[262]])"));
  CHECK_FAILS(kInvalidArgument, "token ids", refuse(R"("prompt":[1,"a"])"));
  CHECK_FAILS(kInvalidArgument, "neither", refuse(R"("prompt":["a",1])"));
  CHECK_FAILS(kInvalidArgument, "'suffix'", refuse(R"("prompt":"a","suffix":"b")"));
  CHECK_FAILS(kInvalidArgument, "'logprobs'", refuse(R"("prompt":"a","logprobs":true)"));
  const std::string full = cat(R"("prompt":["a",)", list(sequence(64)), "]");
  CHECK_FAILS(kTooLong, "a context of 65", refuse(full));
  CHECK(ask(toy, full + R"(,"max_tokens":0)")["usage"]["completion_tokens"].integer() == 0);
}

TEST(offsets_count_the_characters_of_the_text_that_is_returned) {
  Toy toy(kModel);
  const auto offsets = [&](const char* prompt) {
    const Json reply =
        ask(toy, cat(R"("echo":true,"logprobs":0,"max_tokens":1,"prompt":)", prompt));
    return choice(reply)["logprobs"]["text_offset"].text();
  };
  CHECK(offsets(R"("x  <think> y")") == "[0,1,11,12]");  // this token takes in the spaces around it
  CHECK(offsets("[195,120,195,260]") == "[0,1,2,3,8]");  // two characters are broken off
}

TEST(a_client_reuses_neither_the_text_nor_the_scores_of_another) {
  const auto guess = [](const Ids& secret, const char* user) {
    Toy toy(kModel);
    ask(toy, scoring(secret) + R"(,"user":"ann")");
    const int before = toy.program->runs("head_4") + toy.program->runs("head_1");
    const Json reply = ask(toy, cat(scoring(sequence(30)), R"(,"user":")", user, R"(")"));
    return std::pair(reply["usage"]["prompt_tokens_details"]["cached_tokens"].integer(),
                     toy.program->runs("head_4") + toy.program->runs("head_1") - before);
  };
  CHECK(guess(sequence(30), "bob") == guess(sequence(30, 1), "bob"));
  CHECK(guess(sequence(30), "ann").first == 29 && guess(sequence(30), "ann").second == 1);
}

TEST(raw_turns_neither_see_nor_lose_anything_by_a_request) {
  Toy toy(kModel), untouched(kModel), restored(kModel);
  for (Toy* each : {&toy, &untouched}) each->say("ONE", 3);
  ask(toy, R"("prompt":"SECRET")");
  toy.session.save(test::temporary("raw"));
  restored.session.restore(test::temporary("raw"));
  const Json again = ask(restored, R"("prompt":"SECRET")");
  CHECK(again["usage"]["prompt_tokens_details"]["cached_tokens"].integer() == 5);
  for (Toy* each : {&toy, &untouched, &restored}) each->say("TWO", 3);
  CHECK(toy.prompt() == untouched.prompt() && restored.prompt() == untouched.prompt());
}

// Prompts that stay warm while others use the cache.
#include "check.h"
#include "requests.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

// Its prompts take several blocks, of 14 bytes a token.
const Spec kLongModel{{{1, 512, 512}, {64, 256, 192}, {64, 512, 448}}, {1}, /*chat=*/true};

std::string letters(int count, int seed) {
  const Ids ids = sequence(count + 1, seed);
  return {ids.begin() + 1, ids.end()};
}

std::string chat(const std::string& rules, const std::string& text, const char* user = "ann") {
  return cat(R"({"messages":[{"role":"system","content":")", rules,
             R"("},{"role":"user","content":")", text, R"("}],"max_tokens":3,"user":")", user,
             "\"}");
}

std::string text(const std::string& prompt) {
  return cat(R"({"prompt":")", prompt, R"(","max_tokens":3})");
}

Ids ids_at(const Json& reply, const char* key) {
  Ids ids;
  for (const Json& id : reply["runner"][key].array()) ids.push_back(id.integer());
  return ids;
}

// The tokens that the request had to read. Its reply must be that of a cold cache.
int tokens_read(Toy& toy, const std::string& request) {
  const Json reply = ask(toy, request);
  const Ids output = ids_at(reply, "output_ids");
  CHECK(output == reference(ids_at(reply, "prompt_ids"), output.size()));
  CHECK(!toy.program->saw_stale_slot);
  return reply["usage"]["prompt_tokens"].integer() - cached(reply);
}

qnn_llama_options with_megabytes(int megabytes) {
  qnn_llama_options options{};
  options.cache_mb = megabytes;
  return options;
}

}  // namespace

TEST(warm_prompts_of_chats_and_texts_outlast_each_other) {
  Toy toy(kLongModel);
  const std::string rules = letters(150, 1);
  const std::string requests[] = {chat(rules, letters(100, 2)), text(letters(300, 3)),
                                  chat(rules, letters(20, 4)), asking("A title?"),
                                  chat(rules, letters(100, 2), "bob")};
  for (const std::string& request : requests) CHECK(tokens_read(toy, request) > 8);
  for (const int i : {0, 1, 2, 3, 4, 2, 0, 4, 1, 3}) CHECK(tokens_read(toy, requests[i]) == 1);
  CHECK(tokens_read(toy, chat(rules, letters(90, 2) + "XYZ")) == 4);  // from the closest
}

TEST(warm_turns_outlast_a_request) {
  Toy toy(kLongModel);
  toy.say(letters(200, 1), 3);
  ask(toy, asking("A title?"));
  toy.say("MORE", 3);
  CHECK(toy.reply.cached_tokens > 200 && toy.output() == reference(toy.prompt(), 3));
}

TEST(warm_prompts_show_another_client_only_their_system_prompt) {
  const std::string rules = letters(100, 1), secret = letters(150, 2);
  const auto guess = [&](const std::string& sent, const std::string& request) {
    Toy toy(kLongModel);
    ask(toy, chat(rules, sent));
    ask(toy, asking("A title?"));
    return tokens_read(toy, request);
  };
  CHECK(guess(secret, chat(rules, secret)) == 1);
  const int read = guess(secret, chat(rules, secret, "bob"));
  CHECK(read == guess(letters(150, 3), chat(rules, secret, "bob")) && read > 150 && read < 155);
}

TEST(warm_prompts_are_forgotten_by_a_reset_and_left_out_of_a_save) {
  const std::string secret = chat("", letters(150, 2));
  Toy toy(kLongModel), other(kLongModel);
  ask(toy, secret);
  for (Toy* each : {&toy, &other}) ask(*each, asking("A title?"));
  CHECK(saved(toy) == saved(other));
  toy.session.reset();
  CHECK(tokens_read(toy, secret) > 150);

  toy.say(letters(150, 3), 3);
  toy.session.reset();
  ask(toy, asking("A title?"));
  toy.say(letters(150, 3), 3);
  CHECK(toy.reply.cached_tokens == 1);
}

TEST(warm_prompts_stay_within_the_budget_and_the_oldest_go_first) {
  Toy toy(kLongModel);  // the budget is four contexts
  ask(toy, text(letters(400, 0)));
  const size_t before = test::live_bytes;
  for (int seed = 1; seed < 20; ++seed) ask(toy, text(letters(400, seed)));
  CHECK(test::live_bytes < before + 4 * 512 * 14 * 11 / 10);
  CHECK(tokens_read(toy, text(letters(400, 17))) == 1);
  CHECK(tokens_read(toy, text(letters(400, 2))) > 390);

  Toy roomy(kLongModel, with_megabytes(1)), none(kLongModel, with_megabytes(-1));
  for (int seed = 0; seed < 10; ++seed) ask(roomy, text(letters(400, seed)));
  CHECK(tokens_read(roomy, text(letters(400, 0))) == 1);
  for (const int seed : {0, 1, 0}) CHECK(tokens_read(none, text(letters(400, seed))) > 390);
}

TEST(warm_prompts_are_copied_only_when_displaced_and_share_their_start) {
  Toy toy(kLongModel);
  ask(toy, text(letters(490, 1)));
  toy.session.reset();
  const size_t before = test::live_bytes;
  for (int size = 500; size < 504; ++size) ask(toy, text(letters(size, 1)));
  CHECK(test::live_bytes < before + 64 * 14 * 4);  // the ids, and no block

  const std::string rules = letters(400, 2);
  for (const char* user : {"a", "b", "c", "d", "e", "f"}) ask(toy, chat(rules, "Hello", user));
  CHECK(tokens_read(toy, chat(rules, "Hello", "a")) == 1);  // five whole copies would not fit
}

TEST(warm_prompts_from_a_save_outlast_any_number_of_requests) {
  const std::string rules = letters(300, 1);
  Toy first(kLongModel), toy(kLongModel), none(kLongModel, with_megabytes(-1));
  ask(first, chat(rules, ""));
  saved(first);
  for (Toy* each : {&toy, &none}) {
    each->session.restore(test::temporary("saved"));
    ask(*each, R"({"prompt": "", "max_tokens": 0})");
  }
  CHECK(tokens_read(none, chat(rules, "Hello", "bob")) < 10);
  for (const char* user : {"ann", "bob"}) {
    for (int seed = 2; seed < 10; ++seed) ask(toy, text(letters(400, seed)));
    CHECK(tokens_read(toy, chat(rules, "Hello", user)) < 10);
  }
}

TEST(warm_prompts_give_way_when_memory_runs_out) {
  Toy toy(kLongModel);
  const std::string first = text(letters(300, 1)), second = text(letters(300, 2));
  for (const std::string& request : {first, second}) ask(toy, request);
  test::failing_size = 64 * 14;  // a block
  const int read = tokens_read(toy, asking("A title?"));
  test::failing_size = 0;
  CHECK(read > 8);
  for (const std::string& request : {first, second}) CHECK(tokens_read(toy, request) > 290);
  CHECK(tokens_read(toy, first) == 1);
}

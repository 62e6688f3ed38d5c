#include <thread>
#include <utility>

#include "check.h"
#include "toy_model.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;
using test::read_file;
using test::temporary;
using test::write_file;

namespace {

const Spec kChatModel{{{1, 128, 128}, {4, 128, 128}, {16, 128, 112}}, {1, 4}, /*chat=*/true};

qnn_llama_options system_prompt(const char* text) {
  qnn_llama_options options{};
  options.system_prompt = text;
  return options;
}

bool prompt_has(const Toy& toy, const std::string& words) {
  return toy.session.model().tokenizer->decode(toy.prompt()).find(words) != words.npos;
}

std::string saved(Toy& toy) {
  toy.session.save(temporary("saved"));
  return read_file(temporary("saved"));
}

}  // namespace

TEST(a_chat_keeps_its_cache_and_equals_a_fresh_prefill) {
  Toy toy(kChatModel, system_prompt("RULES"));
  const std::string first = toy.say("ONE", 6);
  const int before = toy.reply.prompt_count;
  toy.say("TWO", 6);
  CHECK(prompt_has(toy, "RULES\n\nONE" + first + "TWO"));
  CHECK(toy.reply.cached_tokens >= before && toy.output() == reference(toy.prompt(), 6));
}

TEST(raw_text_keeps_its_own_first_token_through_a_save) {
  Spec spec;
  spec.opening = true;
  Toy toy(spec), restored(spec);
  const std::string path = test::write_file("raw.chat", "");
  toy.say("", 0);  // the prefix stands in for an empty prompt, and does not stay
  toy.session.save(path);
  toy.session.restore(path);
  toy.say("xy", 0);
  CHECK(toy.prompt() == Ids{'x', 'y'});
  toy.session.save(path);
  restored.session.restore(path);
  restored.say("z", 4);
  CHECK(restored.reply.cached_tokens == 2 && restored.output() == reference({'x', 'y', 'z'}, 4));
  CHECK(std::string(toy.session.notes()).empty());
}

TEST(another_client_finds_not_even_the_first_token_in_the_cache) {
  Spec spec;
  spec.opening = true;
  Toy toy(spec);
  const auto cached = [&](const char* user) {
    const std::string request = cat(R"({"prompt":"xyz","max_tokens":0,"user":")", user, "\"}");
    const Json reply = Json::parse(toy.session.complete(request, {}));
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"].integer(0);
  };
  CHECK(cached("one") == 0 && cached("one") == 3 && cached("other") == 0);
}

TEST(raw_text_goes_on_from_the_last_reply) {
  Toy toy;
  const std::string first = toy.say("x", 3);
  toy.say("<end>y", 3);
  CHECK(toy.prompt() == Ids{kPrefix, 'x', first[0], first[1], first[2], 260, 'y'});
  toy.session.reset();
  toy.say("", 3);
  CHECK(toy.prompt() == Ids{kPrefix} && toy.output() == reference({kPrefix}, 3));
  CHECK_FAILS(kInvalidArgument, "base model", Toy({}, system_prompt("RULES")));
}

TEST(a_full_chat_drops_its_oldest_turns_and_keeps_the_system_prompt) {
  Toy toy(kChatModel, system_prompt("RULES"));
  int dropped = 0;
  for (int turn = 0; turn < 20; ++turn) {
    toy.say(cat("TURN", turn, "."), 10);
    dropped += toy.reply.dropped_turns;
    CHECK(toy.output() == reference(toy.prompt(), 10) && prompt_has(toy, "RULES"));
    CHECK(prompt_has(toy, cat("TURN", dropped, ".")) &&
          !prompt_has(toy, cat("TURN", dropped - 1, ".")));
  }
  CHECK(dropped > 10 && dropped < 19);
}

TEST(a_full_chat_drops_enough_to_last) {
  Toy toy(kChatModel);
  int spared = 3, drops = 0;
  for (int turn = 0; turn < 40; ++turn) {
    toy.say("GO", 3);
    if (toy.reply.dropped_turns == 0) {
      ++spared;
      continue;
    }
    CHECK(std::exchange(spared, 0) >= 3 && toy.reply.prompt_count > 40);
    ++drops;
  }
  CHECK(drops >= 3);
  toy.say(std::string(90, 'X'), 3);
  toy.say("GO ON AND ON AND ON", 3);
  CHECK(prompt_has(toy, "X"));  // the newest turn takes more than half, but fits
}

TEST(a_refused_turn_leaves_the_conversation_as_it_was) {
  Toy toy(kChatModel);
  toy.say("ONE", 4);
  CHECK_FAILS(kTooLong, "holds 128", toy.say(std::string(200, 'X'), 4));
  toy.request.sampling.top_p = 2;
  CHECK_FAILS(kInvalidArgument, "top-p is 2", toy.say("X", 4));
  toy.request.sampling.top_p = 1;
  toy.say("TWO", 4);
  CHECK(prompt_has(toy, "ONE") && !prompt_has(toy, "X"));
}

TEST(memory_stays_flat_over_ten_thousand_tokens) {
  Toy toy(kChatModel, system_prompt("RULES"));
  size_t early = 0;
  for (int turn = 0; turn < 520; ++turn) {
    toy.say("GO ON", 20);
    CHECK(toy.reply.output_count == 20);
    if (turn < 20) early = std::max(early, test::live_bytes);
    CHECK(test::live_bytes < early + 1024);
  }
}

TEST(a_restored_conversation_goes_on_as_the_original) {
  for (const bool chat : {true, false}) {
    Spec spec = kChatModel;
    spec.chat = chat;
    Toy original(spec, system_prompt(chat ? "\"RULES\"\n" : nullptr)), restored(spec);
    original.say("é\x01\\", 9);
    original.session.save(temporary("chat"));
    restored.say(std::string(90, 'z'), 9);
    restored.session.restore(temporary("chat"));
    CHECK(restored.say("TWO", 9) == original.say("TWO", 9));
    CHECK(restored.prompt() == original.prompt() &&
          restored.output() == reference(restored.prompt(), 9));
    CHECK(restored.reply.cached_tokens == original.reply.cached_tokens);
  }
}

TEST(a_system_prompt_is_paid_for_once) {
  const std::string rules(60, 'R');
  Toy first(kChatModel, system_prompt(rules.c_str())), second(kChatModel);
  CHECK(first.session.generate(first.request).output_count == 0);
  first.session.save(temporary("rules"));
  second.session.restore(temporary("rules"));
  second.say("HI", 2);
  CHECK(prompt_has(second, rules) && second.reply.cached_tokens > int(rules.size()));
}

TEST(a_bad_save_is_refused_and_harms_nothing) {
  Toy toy(kChatModel);
  toy.say("ONE", 4);
  toy.session.save(temporary("good"));
  const std::string good = read_file(temporary("good"));
  const auto restore = [&](const std::string& bytes) {
    toy.session.restore(write_file("bad", bytes));
  };
  const auto changed = [&](size_t at) { return std::string(good).replace(at, 1, 1, good[at] ^ 2); };

  CHECK_FAILS(kBadFile, "not a saved conversation", restore(""));
  CHECK_FAILS(kBadFile, "truncated", restore(good.substr(0, 20)));
  CHECK_FAILS(kBadFile, "checksum", restore(good.substr(0, good.size() - 1)));
  CHECK_FAILS(kBadFile, "checksum", restore(changed(good.size() - 20)));
  CHECK_FAILS(kIncompatible, "has format 3", restore(changed(8)));
  CHECK_FAILS(kIo, "No such file", toy.session.restore(temporary("missing")));
  CHECK_FAILS(kIncompatible, "another model", Toy().session.restore(temporary("good")));
  qnn_llama_options raw{};
  raw.raw = 1;
  CHECK_FAILS(kIncompatible, "holds a chat",
              Toy(kChatModel, raw).session.restore(temporary("good")));

  toy.say("TWO", 4);
  CHECK(prompt_has(toy, "ONE") && toy.output() == reference(toy.prompt(), 4));
}

TEST(saving_replaces_only_a_saved_conversation) {
  Toy toy;
  CHECK_FAILS(kInvalidArgument, "not a saved", toy.session.save(write_file("notes", "mine")));
  CHECK(read_file(temporary("notes")) == "mine");
  CHECK_FAILS(kIo, "cannot write", toy.session.save(temporary("no/folder")));
  CHECK_FAILS(kIo, "not a regular file", toy.session.save(temporary(".")));
}

TEST(a_save_holds_nothing_that_was_forgotten) {
  for (const bool chat : {true, false}) {
    Spec spec = kChatModel;
    spec.chat = chat;
    // Two sessions that differ only in what they have forgotten must save the same bytes.
    const auto after_reset = [&](const char* secret) {
      Toy toy(spec, system_prompt(chat ? "RULES" : nullptr));
      toy.say(secret, 5);
      toy.session.save(temporary("before"));
      toy.session.restore(temporary("before"));
      toy.session.reset();
      return saved(toy);
    };
    CHECK(after_reset("SECRET") == after_reset("OTHER WORDS"));
  }
  const auto after_new_rules = [](const char* secret) {
    Toy first(kChatModel, system_prompt(secret)), second(kChatModel, system_prompt("RULES"));
    first.session.generate(first.request);
    first.session.save(temporary("before"));
    second.session.restore(temporary("before"));
    return saved(second);
  };
  CHECK(after_new_rules("SECRET") == after_new_rules("OTHER WORDS"));
  const auto after_dropping = [](char secret) {
    Toy toy(kChatModel);
    toy.generate(sequence(20, secret), 2);
    toy.say(std::string(70, secret), 2);
    toy.say(std::string(70, 'X'), 2);
    CHECK(toy.reply.dropped_turns == 1);
    return saved(toy);
  };
  CHECK(after_dropping('S') == after_dropping('O'));
}

TEST(a_save_after_a_reset_keeps_the_system_prompt_in_its_cache) {
  const std::string rules(60, 'R');
  Toy first(kChatModel, system_prompt(rules.c_str())), second(kChatModel);
  first.say("ONE", 2);
  first.session.reset();
  first.session.save(temporary("rules"));
  second.session.restore(temporary("rules"));
  second.say("HI", 2);
  CHECK(second.reply.cached_tokens > 60 && second.output() == reference(second.prompt(), 2));
}

TEST(a_request_with_no_turn_changes_neither_conversation_nor_cache) {
  for (const bool chat : {true, false}) {
    Spec spec = kChatModel;
    spec.chat = chat;
    Toy toy(spec), untouched(spec);
    for (Toy* each : {&toy, &untouched}) each->say("ONE", 5);
    toy.request.no_turn = 1;
    toy.say(std::string(100, 'X'), 0);  // in a chat, this would drop the first turn
    toy.generate(sequence(30), 0);
    CHECK_FAILS(kTooLong, "holds 128", toy.say(std::string(200, 'X'), 0));
    toy.request.no_turn = 0;
    CHECK(saved(toy) == saved(untouched));
    CHECK(toy.say("TWO", 5) == untouched.say("TWO", 5) && toy.prompt() == untouched.prompt());
  }
}

TEST(a_cancel_just_before_a_turn_ends_that_turn_alone) {
  Toy toy(kChatModel);
  toy.say("ONE", 4);
  toy.session.cancel();
  toy.say("X", 4);
  CHECK(toy.reply.stop_reason == QNN_LLAMA_STOP_CANCELLED && toy.output().empty());
  toy.say("TWO", 4);
  CHECK(prompt_has(toy, "ONE") && !prompt_has(toy, "X"));
  CHECK(toy.output() == reference(toy.prompt(), 4));
}

TEST(a_late_cancel_lapses_or_is_withdrawn) {
  Toy toy(kChatModel);
  const auto is_spared = [&](auto between) {
    toy.session.cancel();
    between();
    toy.say("ONE", 2);
    return toy.reply.stop_reason == QNN_LLAMA_STOP_MAX_TOKENS;
  };
  toy.session.save(temporary("empty"));
  CHECK(is_spared([&] { toy.session.reset(); }));
  CHECK(is_spared([&] { toy.session.restore(temporary("empty")); }));
  CHECK(is_spared([&] { CHECK_FAILS(kTooLong, "128", toy.say(std::string(200, 'X'), 2)); }));
  CHECK(is_spared([] { std::this_thread::sleep_for(Cancellation::kWait); }));
}

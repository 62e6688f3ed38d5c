#include "history/truncation.h"

#include <set>
#include <utility>

#include "check.h"
#include "requests.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

// Stands in for a template: a token for each character of content, and one for each message.
struct Writer {
  Messages write(const Messages& messages, int max_tokens = 10) {
    const auto encode = [this](const History& history) {
      seen += history.messages.size();
      if (history.messages.size() > 1000) throw Error(Code::kTooLong, "too many steps");
      Ids ids;
      for (const Json& message : history.messages) {
        ids.push_back(message["index"].integer());
        ids.resize(ids.size() + text_at(message, "content").size(), -1);
      }
      return ids;
    };
    const auto count = [&](History history) {
      for (Json& message : history.messages) message.set("index", 0);
      return encode(history).size();
    };
    History history{messages, {}};
    for (size_t i = 0; i < messages.size(); ++i) history.messages[i].set("index", i);
    const TruncatedPrompt prompt = truncated_prompt(history, {400, max_tokens, encode, count});
    Messages kept;
    for (const int32_t id : prompt.ids) {
      if (id >= 0) kept.push_back(history.messages[id]);
    }
    CHECK(kept.size() + prompt.dropped_messages == messages.size());
    dropped = prompt.dropped_messages;
    tokens = prompt.ids.size();
    return kept;
  }

  size_t seen = 0, dropped = 0, tokens = 0;
};

void add(Messages& messages, const char* role, size_t size) {
  messages.push_back(text_message(role, std::string(size, 'x')));
}

void add_two_calls(Messages& messages) {
  add(messages, "assistant", 4);
  messages.back().set("tool_calls", Json::parse("[{},{}]"));
  add(messages, "tool", 4);
  add(messages, "tool", 4);
}

// The first letter of each role, with "c" for a message with calls.
std::string shape(const Messages& messages) {
  std::string letters;
  for (const Json& message : messages) {
    letters += calls_of(message).empty() ? message["role"].string()[0] : 'c';
  }
  return letters;
}

std::string request_for(const Messages& messages, const char* more) {
  return cat(R"({"max_tokens":3,"messages":)", Json::array(messages).text(), more, "}");
}

}  // namespace

TEST(truncation_keeps_its_cut_for_many_requests_whatever_their_short_limits) {
  Writer writer;
  Messages messages;
  add(messages, "system", 19);
  add(messages, "system", 19);
  std::set<size_t> cuts;
  for (int turn = 0; turn < 100; ++turn) {
    add(messages, "user", 3 + turn % 5);
    if (turn % 3 == 0) add_two_calls(messages);
    CHECK(shape(writer.write(messages, 1 + turn % 9)).substr(0, 3) == "ssu");
    CHECK(writer.tokens <= size_t(400 - 1 - turn % 9) && (!writer.dropped || writer.tokens > 190));
    cuts.insert(writer.dropped);
    add(messages, "assistant", 4);
  }
  CHECK(cuts.size() > 5 && cuts.size() < 12);
}

TEST(truncation_within_a_long_turn_keeps_its_question_and_whole_calls) {
  Writer writer;
  Messages messages;
  for (const char* role : {"system", "user", "assistant", "user"}) add(messages, role, 9);
  std::set<size_t> cuts;
  for (int step = 0; step < 100; ++step) {
    add_two_calls(messages);
    const Messages kept = writer.write(messages);
    CHECK(writer.tokens <= 390);
    if (!writer.dropped) continue;
    CHECK(shape(kept).substr(0, 5) == "suctt" && kept[1]["index"].integer() == 3);
    cuts.insert(writer.dropped);
  }
  CHECK(cuts.size() > 5 && cuts.size() < 12);
  add(messages, "assistant", 0);
  writer.write(messages);
  const size_t dropped = writer.dropped;
  add(messages, "user", 0);
  writer.write(messages);
  CHECK(writer.dropped == dropped);
}

TEST(truncation_keeps_the_newest_calls_beside_a_long_system_prompt) {
  Writer writer;
  Messages messages;
  add(messages, "system", 300);
  for (const char* role : {"user", "assistant", "user"}) add(messages, role, 4);
  for (int step = 0; step < 3; ++step) add_two_calls(messages);
  CHECK(shape(writer.write(messages, /*max_tokens=*/-1)) == "sucttcttctt");
  add_two_calls(messages);
  CHECK(shape(writer.write(messages, /*max_tokens=*/-1)) == "sucttcttctt");
}

TEST(truncation_writes_each_of_thousands_of_messages_a_few_times) {
  for (const bool one_turn : {false, true}) {
    Writer writer;
    Messages messages;
    for (int i = 0; i < 1000; ++i) {
      if (!one_turn || i == 0) add(messages, "user", 9);
      add_two_calls(messages);
    }
    CHECK(shape(writer.write(messages)).substr(0, 4) == "uctt" && writer.tokens > 190);
    CHECK(writer.seen < 4 * messages.size());
  }
}

TEST(truncation_of_a_request_is_that_of_the_turns) {
  qnn_llama_options options{};
  options.system_prompt = "RULES";
  Toy turns(kChatModel, options), requests(kChatModel, options);
  Messages messages;
  for (int turn = 0; turn < 40; ++turn) {
    const std::string question(1 + turn % 4, 'A' + turn % 26);
    messages.push_back(text_message("user", question));
    const Json reply = ask(requests, request_for(messages, R"(,"truncation":"auto")"));
    CHECK(content(reply) == turns.say(question, 3));
    CHECK(reply["usage"]["prompt_tokens"].integer() == int(turns.reply.prompt_count));
    messages.push_back(text_message("assistant", content(reply)));
  }
}

TEST(truncation_is_off_unless_the_request_or_the_session_asks) {
  Messages messages;
  for (int i = 0; i < 21; ++i) add(messages, i % 2 ? "assistant" : "user", 9);
  qnn_llama_options options{};
  options.auto_truncation = 1;
  Toy plain(kChatModel), truncating(kChatModel, options);
  constexpr char kWords[] = "prompt is too long";
  CHECK_FAILS(kTooLong, kWords, ask(plain, request_for(messages, "")));
  CHECK(reason(ask(truncating, request_for(messages, ""))) == "length");
  CHECK_FAILS(kTooLong, kWords,
              ask(truncating, request_for(messages, R"(,"truncation":"disabled")")));
  CHECK_FAILS(kTooLong, kWords, ask(truncating, asking(std::string(200, 'X'))));
  CHECK_FAILS(kTooLong, kWords, ask(plain, cat(R"({"prompt":")", std::string(200, 'X'), "\"}")));
}

TEST(truncation_lets_a_chat_go_on_from_the_cache_in_flat_memory) {
  Toy toy({{{1, 512, 512}, {16, 512, 496}}, {1}, /*chat=*/true});
  std::string messages = text_message("system", std::string(40, 'R')).text();
  messages.reserve(1 << 16);
  size_t prompt_tokens = 0, cached_tokens = 0, early = 0, late = 0;
  for (int turn = 0; turn < 150; ++turn) {
    messages += "," + text_message("user", cat("Q", turn)).text();
    const Json reply =
        ask(toy, cat(R"({"max_tokens":3,"truncation":"auto","messages":[)", messages, "]}"));
    prompt_tokens += reply["usage"]["prompt_tokens"].integer();
    cached_tokens += cached(reply);
    messages += "," + text_message("assistant", content(reply)).text();
    ask(toy, asking(cat("A title for ", turn), R"("max_tokens":1)"));

    size_t& peak = turn < 90 ? early : late;
    peak = std::max(peak, test::live_bytes);
  }
  CHECK(cached_tokens * 10 > prompt_tokens * 9 && late < early + 8192);
}

#include <cstdlib>
#include <ctime>

#include "base/bytes.h"
#include "base/xxh64.h"
#include "check.h"
#include "requests.h"
#include "text/sample.h"

using namespace qnn_llama;
using namespace qnn_llama::toy;

namespace {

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

// The small parts: JSON, the checksum, the container, stop strings and the guesser.
#include <random>

#include "base/json.h"
#include "base/json_writer.h"
#include "base/xxh64.h"
#include "check.h"
#include "generate/guesser.h"
#include "generate/reply_text.h"
#include "model/container.h"
#include "toy_model.h"

using namespace qnn_llama;
using toy::Ids;

TEST(json_reads_what_python_writes) {
  const Json json =
      Json::parse(R"( {"a": [1, -2.5e1, true], "b": "\u00e9\ud83d\ude00\n", "c": null} )");
  const std::vector<Json>& a = json["a"].array();
  CHECK(a[0].integer() == 1 && a[1].number() == -25 && a[2].boolean());
  CHECK(json["b"].string() == "é😀\n" && json["c"].is_null() && !json.find("c") && !json.find("d"));
  CHECK_FAILS(kBadFile, "'d' is missing", json["d"]);
  CHECK_FAILS(kBadFile, "'b' is not a number", json["b"].number());
  CHECK_FAILS(kBadFile, "from 2 to 3", a[0].integer(2, 3));

  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += char(byte);
  CHECK(Json::parse(JsonValue(bytes).text()).string() == bytes);
  const std::vector<JsonValue> items = {1, UINT64_MAX, -0.5, HUGE_VAL, true, "a", JsonValue()};
  CHECK(JsonValue::object({{"k", JsonValue::array(items.begin(), items.end())}}).text() ==
        R"({"k":[1,18446744073709551615,-0.5,null,true,"a",null]})");
}

TEST(json_is_changed_and_written_back) {
  Json json = Json::parse(R"({"a": 1, "b": null, "a": [1.0, 1e2, -7]})", Code::kInvalidArgument);
  CHECK(json.member("b") && !json.member("c"));
  CHECK(!json["a"].array()[1].is_integer() && json["a"].array()[2].is_integer());
  CHECK_FAILS(kInvalidArgument, "'a' is not a string", json["a"].string());
  json.set("c", "\b\x1f/");
  json.set("b", true);
  CHECK(json.text() == R"({"a":[1.0,1e2,-7],"b":true,"c":"\b\u001f/"})");
  json.erase("a");
  CHECK(json.members().size() == 2 && json["b"].boolean());
}

TEST(json_is_strict) {
  for (const char* text :
       {"", "[1,]", "{\"a\":1,}", "01", "1.", "+1", "NaN", "1e999", "\"a", "\"\n\"", "\"\\x\"",
        "\"\\ud800\"", "\"\\u12\"", "[] []", "{1:2}", "tru", "\"\\"}) {
    CHECK_FAILS(kBadFile, "invalid JSON", Json::parse(text));
  }
  CHECK_FAILS(kBadFile, "too deeply", Json::parse(std::string(100000, '[')));
}

TEST(xxh64_matches_the_reference_in_any_pieces) {
  CHECK(xxh64("") == 0xEF46DB3751D8E999);
  std::string bytes;
  for (int i = 0; i < 111; ++i) bytes += char(i * 7);
  for (size_t piece = 1; piece <= bytes.size(); ++piece) {
    Xxh64 hash;
    for (size_t at = 0; at < bytes.size(); at += piece) hash.update(bytes.substr(at, piece));
    CHECK(hash.digest() == 0xF53ED9F22184BC0C);  // from Python's xxhash
  }
}

TEST(every_altered_byte_of_a_model_is_noticed) {
  const std::string good = toy::Spec().file();
  CHECK(open_container(good, "x", true).manifest == toy::Spec().manifest());
  for (size_t at = 0; at < good.size(); at += at + 200 < good.size() ? 97 : 1) {
    std::string bad = good;
    bad[at] ^= 1;
    const bool is_version = good.size() - at <= 23 && good.size() - at > 20;
    CHECK(test::fails(is_version ? Code::kIncompatible : Code::kBadFile,
                      "fix:", [&] { open_container(bad, "x", true); }));
  }
}

TEST(stop_strings_are_held_back_across_pieces) {
  const char* stops[] = {"END", "é!"};
  ReplyText text(100);
  text.start(stops, 2);
  CHECK(text.append("aE") == "a" && text.append("N") == "" && text.append("Eé") == "ENE");
  CHECK(text.append("?EN") == "é?" && !text.stopped());
  CHECK(text.append("Dx") == "" && text.stopped() && text.finish() == "" &&
        text.text() == "aENEé?");

  text.start(stops, 2);
  CHECK(text.append("aé!bEND") == "a" && text.stopped());
  text.start(stops, 2);
  CHECK(text.append("EN") == "" && text.finish() == "EN" && !text.stopped());
  for (const char* bad : {"", "\xA9"}) CHECK_FAILS(kInvalidArgument, "stop", text.start(&bad, 1));
}

TEST(the_guesser_copies_what_followed_the_longest_match) {
  const auto guess = [](const Ids& ids, double overhead = 0.2) {
    Guesser guesser;
    guesser.observe(ids);
    Ids out(4);
    return guesser.guess(ids, overhead, out.data(), 4) ? out : Ids{};
  };
  CHECK(guess({1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2, 3}) == Ids{4, 5, 6, 7});
  CHECK(guess({1, 2, 1, 2, 1}) == Ids{2, 1, 2, 1});
  CHECK(guess({1}).empty() && guess({1, 2, 3, 1}).empty());  // one token is too little
  CHECK(guess({1, 2, 1, 2, 1}, 1.0).empty());
}

TEST(the_guesser_backs_off_on_noise_and_returns_for_a_quotation) {
  std::mt19937 random(0);
  Guesser guesser;
  Ids ids = {0};
  int guesses = 0;
  int32_t out = 0;
  while (ids.size() < 1000) {  // twelve symbols: many matches, and few that come true
    ids.push_back(random() % 12);
    guesser.observe(ids);
    guesses += guesser.guess(ids, 0.3, &out, 1);
  }
  CHECK(guesses < 50);
  for (int i = 100; i < 130; ++i) {
    ids.push_back(ids[i]);
    guesser.observe(ids);
  }
  CHECK(guesser.guess(ids, 0.3, &out, 1) && out == ids[130]);
}

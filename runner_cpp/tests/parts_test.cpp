// The small parts: JSON, the checksum, the container and stop strings.
#include "base/json.h"
#include "base/xxh64.h"
#include "check.h"
#include "file/container.h"
#include "generate/reply_text.h"
#include "toy_model.h"

using namespace qnn_llama;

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
  CHECK(Json::parse(Json(bytes).text()).string() == bytes);
  const std::vector<Json> items = {1, UINT64_MAX, -0.5, HUGE_VAL, true, "a", Json()};
  CHECK(Json::object({{"k", Json::array(items.begin(), items.end())}}).text() ==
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

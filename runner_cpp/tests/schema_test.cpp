// Limits and fuzzing of constraints. tests/runtime/test_schemas.py compares them with `jsonschema`.
#include <cstdlib>
#include <random>

#include "check.h"
#include "masks/constraint.h"
#include "text/sample.h"

using namespace qnn_llama;

namespace {

constexpr int kVocab = 262;

struct Fixture {
  void start(const std::string& schema) {
    rules.content = ReplyRules::Content::kSchema;
    rules.schema = Json::parse(schema);
    constraint.start(rules);
  }

  // The number of bytes that the masks let through.
  size_t feed(const std::string& text) {
    size_t at = 0;
    for (; at < text.size() && constraint.allowed()->allows(uint8_t(text[at])); ++at) {
      constraint.accept(uint8_t(text[at]));
    }
    return at;
  }

  const std::string tables = sample::section(sample::arrays(TokenTables::kByteLevel, {}));
  const Tokenizer tokenizer{tables.data(), tables.size()};
  Constraint constraint{tokenizer, kVocab, {sample::kEnd}};
  ReplyRules rules;
};

std::string repeated(const std::string& text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

// The pieces of a pattern in any order, so that about half of these can be read.
std::string random_pattern(std::mt19937& random) {
  static const char* const kPieces[] = {"a",   "b",     "é",       ".",      "^",     "$",    "|",
                                        "*",   "+",     "?",       "{2}",    "{0,3}", "{",    "(",
                                        ")",   "(a|b)", "(?=a)",   "(?!b$)", "(a*)*", "(?i)", "(?<",
                                        "[",   "]",     "[^a]",    "[a-",    "[:",    "\\",   "\\d",
                                        "\\b", "\\u",   "\\ud83d", "\\x{",   "1",     "\xFF"};
  std::string pattern;
  for (int count = random() % 5; count > 0; --count)
    pattern += kPieces[random() % std::size(kPieces)];
  return Json(pattern).text();
}

// Mostly sound keywords in any mix, with now and then a value of the wrong kind.
std::string random_schema(std::mt19937& random, int depth) {
  const auto pick = [&](std::initializer_list<const char*> texts) {
    return texts.begin()[random() % texts.size()];
  };
  const auto value = [&] {
    return pick({"null", "true", "0", "1", "-1.5", "2.0", "1e300", R"("")", R"("a")", R"("é\n😀")",
                 "\"\xFF\"", "[]", "[1,[2]]", "{}", R"({"a":{"b":1}})"});
  };
  const auto inner = [&] { return random_schema(random, depth + 1); };
  if (depth > 3 || random() % 12 == 0) return pick({"true", "{}", "false", R"({"type":"null"})"});
  std::string text;
  for (int count = 1 + random() % 3; count > 0; --count) {
    text += text.empty() ? '{' : ',';
    const char* keyword = "";
    std::string content;
    const auto two = [&](const char* a, const char* b, const char* c, auto make) {
      content = a + std::string(make()) + b;  // in two statements, so that the order is fixed
      content += std::string(make()) + c;
    };
    switch (random() % 17) {
      case 0:
        keyword = "type", content = pick({R"("object")", R"("array")", R"("string")",
                                          R"(["integer","null"])", R"("number")"});
        break;
      case 1:
        keyword = pick({"enum", "enum", "const"}), two("[", ",", "]", value);
        break;
      case 2:
      case 3:
        keyword = pick({"anyOf", "oneOf", "allOf", "prefixItems", "items"}),
        two("[", ",", "]", inner);
        break;
      case 4:
      case 5:
        keyword = pick({"properties", "properties", "$defs", "dependencies"}),
        two(R"({"a":)", R"(,"b":)", "}", inner);
        break;
      case 6:
        keyword =
            pick({"items", "additionalProperties", "not", "if", "then", "else", "propertyNames"}),
        content = inner();
        break;
      case 7:
        keyword = "required", content = pick({R"(["a"])", R"(["b","a"])", R"([""])"});
        break;
      case 8:
        keyword = pick(
            {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}),
        content = pick({"0", "1", "3"});
        break;
      case 9:
      case 10:
        keyword = "pattern", content = random_pattern(random);
        break;
      case 11:
        keyword = "patternProperties", content = "{" + random_pattern(random);
        content += ":" + inner() + "}";
        break;
      case 12:
      case 13:
        keyword =
            pick({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
        content = pick({"0", "-0.0", "3", "-17", "0.25", "1e-40", "1e-300", "-1e39", "1e40",
                        "1e308", "999999999999999", "0.30000000000000000000000000000000000000001"});
        break;
      case 14:
        keyword = pick({"uniqueItems", "nullable", "required"}), content = "true";
        break;
      case 15:
        keyword = pick({"format", "format", "$id", "discriminator"});
        content = pick({R"("date")", R"("int8")", R"("byte")", R"("a")"});
        break;
      default:
        keyword = "$ref", content = pick({R"("#")", R"("#")", R"("#/$defs/a")", R"("#/anyOf/1")",
                                          R"("#/%6")", R"("#/items/~")"});
    }
    text += cat('"', keyword, "\":", random() % 40 ? content : value());
  }
  return text + "}";
}

}  // namespace

TEST(fuzz_schemas) {
  const char* setting = std::getenv("FUZZ_ROUNDS");
  const int rounds = setting ? std::atoi(setting) : 300;
  std::mt19937 random(rounds);
  Fixture f;
  int refused = 0, finished = 0;
  for (int round = 0; round < rounds; ++round) {
    const std::string schema = random_schema(random, 0);
    const bool tools = round % 4 == 0;
    f.rules = {};
    f.rules.strict = round % 3 == 0;
    if (tools) {
      f.rules.thinking = {"<think>", "aba"};
      f.rules.tools = {{"f", Json::parse(schema), f.rules.strict}, {"fé", {}}};
      f.rules.tool_format = {round % 8 ? "<think>>" : "", round % 8 ? ">" : "", "a", true};
      f.rules.tool_choice = ReplyRules::ToolChoice(random() % 3);
    }
    try {
      tools&& random() % 2 ? f.constraint.start(f.rules) : f.start(schema);
    } catch (const Error& error) {
      CHECK(error.code() == Code::kInvalidArgument);
      ++refused;
      continue;
    }
    // From here on nothing may throw: allowed() would at a dead end.
    std::string text;
    for (int step = 0; step < 24; ++step) {
      int32_t id = 0;
      const bool forced = f.constraint.forced(&id, 1);
      const TokenMask* mask = f.constraint.allowed();
      const auto allowed = [&] { return !mask || mask->allows(id); };
      if (!forced || !allowed()) id = "\"\"{}[],\\ab"[random() % 10];
      while (!allowed()) id = random() % kVocab;
      if (id == sample::kEnd) {
        if (!tools) Json::parse(text);
        ++finished;
        break;
      }
      f.constraint.accept(id);
      text += f.tokenizer.bytes(id);
    }
  }
  CHECK(refused > rounds / 20 && finished > rounds / 20);  // both sides of the checks are reached
}

TEST(a_number_ends_where_the_model_ends_it_whatever_was_to_follow) {
  Fixture f;
  f.start(R"({"items":{"type":"integer","minimum":5},"maxItems":1})");
  const auto still_allowed = [&](char wanted) {
    const TokenMask* mask = f.constraint.allowed();
    f.constraint.keep_end_of_scalar(wanted);
    return cat(mask->allows('0'), mask->allows(']'));
  };
  CHECK(f.feed("[1") == 2 && f.constraint.in_scalar() && still_allowed(',') == "10");
  CHECK(f.feed("2") == 1 && still_allowed('x') == "11" && still_allowed(',') == "01");
}

TEST(schemas_have_limits) {
  Fixture f;
  CHECK_FAILS(kInvalidArgument, "the limit is 262144",
              f.start(R"({"title":")" + std::string(1 << 18, 'a') + "\"}"));
  const std::string choice = R"({"anyOf":[{"minItems":1},{"maxItems":9}]},)";
  const std::string choices = R"({"allOf":[)" + repeated(choice, 400) + "true]}";
  f.rules.strict = true;
  CHECK_FAILS(kInvalidArgument, "too many alternatives", f.start(choices));
  f.rules.strict = false;
  f.start(choices);
  CHECK(f.constraint.unenforced().at(0).find("too many alternatives") != std::string::npos);
  std::string options;
  for (int i = 0; i < 30; ++i) options += cat(R"({"required":["a)", i, R"(","b)", i, R"("]},)");
  f.start(R"({"oneOf":[)" + options + "true]}");
  CHECK(f.constraint.unenforced().size() == 1);  // it is read as anyOf
  CHECK_FAILS(kInvalidArgument, "'\xEF\xBF\xBD' is not valid UTF-8",
              f.start("{\"const\":\"\xFF\"}"));
}

TEST(replies_have_limits_and_can_end_at_each) {
  Fixture f;
  f.start("true");
  CHECK(f.feed(std::string(99, ' ')) == 16);
  CHECK(f.feed(std::string(99, '[')) == 60);
  CHECK(f.feed(std::string(99, '9')) == 40);
  CHECK(f.feed("e269") == 3 && f.feed("8") == 1);
  CHECK(f.feed(std::string(999, '\n')) == 16 + 4 * 60);
  CHECK(f.feed(std::string(99, ']')) == 60 && f.constraint.allowed()->allows(sample::kEnd));

  // An object needs room for its array, so the last level is closed to it.
  f.start(R"({"items":{"$ref":"#"},"required":["a"],"properties":{"a":{"type":"array"}}})");
  CHECK(f.feed(std::string(59, '[') + "{") == 59);
}

// With a stack for each alternative, this would take 2 to the 50th of them.
TEST(nested_alternatives_do_not_multiply) {
  Fixture f;
  f.start(R"({"anyOf":[{"items":{"$ref":"#"},"maxItems":1},{"items":{"$ref":"#"},"minItems":3}]})");
  CHECK(f.feed(std::string(50, '[') + "1,2]") == 53);
  CHECK(f.feed(",3" + std::string(50, ']')) == 52);
}

TEST(a_repeated_schema_and_its_masks_allocate_little) {
  Fixture f;
  const auto allocations_of = [](auto action) {
    const size_t before = test::allocations;
    action();
    return test::allocations - before;
  };
  std::string schema = R"({"items":{"enum":[0)";
  for (int i = 1; i < 200; ++i) schema += cat(",", i);
  f.start(schema + "]}}");
  CHECK(allocations_of([&] { f.constraint.start(f.rules); }) < 50);
  const std::string text = "[" + repeated("17, ", 300) + "199]";
  CHECK(allocations_of([&] { CHECK(f.feed(text) == text.size()); }) < 4);
}

TEST(a_reply_that_no_token_can_end_is_an_error) {
  Fixture f;
  Constraint endless(f.tokenizer, '!' + 1, {});
  f.start("true");
  endless.start(f.rules);
  for (int i = 0; i < 16; ++i) endless.accept(' ');
  CHECK_FAILS(kInvalidArgument, "no token", endless.allowed());
}

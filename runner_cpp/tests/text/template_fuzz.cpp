// A seeded fuzzer for stored templates, meant for the sanitizers. It grafts parts of a template
// that uses every construct onto each other. The result must fail with an Error or give a text, in
// which whatever came from the message is still untrusted.
//
//   qnn_llama_template_fuzz CHAT.json [ROUNDS [SEED]]
#include <iostream>
#include <random>
#include <stdexcept>

#include "base/os.h"
#include "jinja/evaluate.h"
#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

constexpr uint32_t kOnlyInMessages = U'§';
constexpr char kMessages[] = R"([{"content": " §a,§\n'%s{} 😀", "data":
    {"b": [1, -0.0, 1e300, 99999999999999999999], "a": {"§": null}, "d": {}, "e": true}}])";
constexpr char kOddConstants[] = R"([9223372036854775807, -9223372036854775808, -1, 0, 99999, 1e308,
    5e-324, "", "%", "{", "%9999Y", "loop", null, {"a": []}, [], ["break"], ["continue"],
    ["name", "loop"], ["name", "ns"], ["name", "f"], ["name", "strftime_now"]])";

class Fuzzer {
 public:
  // The tree is a "do" of two assignments and an "if", whose branches are the cases.
  Fuzzer(const Json& tree, uint32_t seed) : top_(tree.array()), random_(seed) {
    for (size_t i = 4; i < top_.back().array().size(); i += 2) collect(top_.back().array()[i]);
  }

  bool try_one() {
    const std::vector<Json>& branches = top_.back().array();
    Json tree = branches[4 + 2 * below((branches.size() - 4) / 2)];
    for (size_t n = 1 + below(3); n > 0; --n) tree = damaged(tree);
    try {
      const Node node = Node::read(Json::array({"do", top_[1], top_[2], tree}));
      const Rendering rendering(printable_, marks_, /*steps=*/5000);
      const Value messages = Value::of_json(messages_, Source::kUntrusted);
      for (const Char c : evaluate(node, {{"messages", messages}}, {})) {
        if (c.code == kOnlyInMessages && c.source != Source::kUntrusted) {
          throw std::logic_error(tree.text());
        }
      }
      return true;
    } catch (const Error&) {
      return false;
    }
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  void collect(const Json& node) {
    donors_.push_back(&node);
    if (!node.is_array()) return;
    for (const Json& part : node.array()) collect(part);
  }

  Json damaged(const Json& node) {
    if (!node.is_array() || node.array().size() < 2 || below(8) == 0) {
      return below(3) == 0 ? odd_.array()[below(odd_.array().size())]
                           : *donors_[below(donors_.size())];
    }
    std::vector<Json> parts = node.array();
    const size_t at = below(16) == 0 ? 0 : 1 + below(parts.size() - 1);
    if (below(16) == 0) {
      parts.erase(parts.begin() + at);
    } else {
      parts[at] = damaged(parts[at]);
    }
    return Json::array(std::move(parts));
  }

  const std::vector<Json>& top_;
  const Json messages_ = Json::parse(kMessages), odd_ = Json::parse(kOddConstants);
  const std::vector<uint32_t> printable_ = {' ', 0x7F, 0xA1, 0xAD};
  const std::vector<std::string> marks_ = {"a,"};
  std::vector<const Json*> donors_;
  std::mt19937 random_;
};

}  // namespace
}  // namespace qnn_llama::jinja

int main(int argc, char** argv) {
  using namespace qnn_llama;
  if (argc < 2) return 2;
  const Json chat = Json::parse(MappedFile(argv[1]).bytes());
  const int rounds = argc > 2 ? std::stoi(argv[2]) : 1000;
  jinja::Fuzzer fuzzer(chat["template"], argc > 3 ? std::stoul(argv[3]) : 1);
  int rendered = 0;
  for (int round = 0; round < rounds; ++round) rendered += fuzzer.try_one();
  std::cout << "of " << rounds << " damaged templates, " << rendered << " gave a text\n";
  return rendered > 0 && rendered < rounds ? 0 : 1;
}

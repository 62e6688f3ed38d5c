#include "jinja/tree.h"

#include <algorithm>

#include "jinja/rendering.h"

namespace qnn_llama::jinja {
namespace {

struct Form {
  std::string_view name;
  Op op;
  size_t parts;  // the least number
  size_t group;  // more may follow in groups of this size, unless it is 0
};

constexpr Form kForms[] = {{"do", Op::kDo, 0, 1},
                           {"if", Op::kIf, 1, 2},
                           {"for", Op::kFor, 5, 0},
                           {"break", Op::kBreak, 0, 0},
                           {"continue", Op::kContinue, 0, 0},
                           {"set", Op::kSet, 2, 0},
                           {"scope", Op::kScope, 1, 0},
                           {"capture", Op::kCapture, 1, 0},
                           {"macro", Op::kMacro, 2, 2},
                           {"name", Op::kName, 1, 0},
                           {"attribute", Op::kAttribute, 2, 0},
                           {"item", Op::kItem, 2, 0},
                           {"slice", Op::kSlice, 4, 0},
                           {"list", Op::kList, 0, 1},
                           {"tuple", Op::kTuple, 0, 1},
                           {"dict", Op::kDict, 0, 2},
                           {"not", Op::kNot, 1, 0},
                           {"operate", Op::kOperate, 1, 2},
                           {"call", Op::kCall, 2, 1},
                           {"method", Op::kMethod, 3, 1},
                           {"filter", Op::kFilter, 3, 1},
                           {"test", Op::kTest, 3, 1},
                           {"unsupported", Op::kUnsupported, 1, 0}};

[[noreturn]] void fail_damaged(const std::string& why) {
  throw Error(Code::kBadFile, "the chat template " + why);
}

Node read_node(const Json& json, size_t& count) {
  if (++count > kMaxNodes) fail_damaged(cat("has more than ", kMaxNodes, " nodes"));
  Node node;
  if (!json.is_array()) {
    node.value = Value::of_json(json, Source::kTemplate);
    if (json.is_string()) node.word = json.string();
    return node;
  }
  const std::vector<Json>& list = json.array();
  const Form* form = std::find_if(std::begin(kForms), std::end(kForms), [&](const Form& known) {
    if (list.size() <= known.parts || list[0].string() != known.name) return false;
    const size_t more = list.size() - 1 - known.parts;
    return known.group == 0 ? more == 0 : more % known.group == 0;
  });
  if (form == std::end(kForms)) fail_damaged("has the bad node " + json.text().substr(0, 40));
  node.op = form->op;
  for (size_t i = 1; i < list.size(); ++i) node.parts.push_back(read_node(list[i], count));
  return node;
}

}  // namespace

Node Node::read(const Json& json) {
  const std::vector<uint32_t> unused;
  const std::vector<std::string> no_marks;
  const Rendering rendering(unused, no_marks);
  size_t count = 0;
  try {
    return read_node(json, count);
  } catch (const Error& error) {
    throw Error(Code::kBadFile, error.cause());  // also if its constants exceed a limit
  }
}

}  // namespace qnn_llama::jinja

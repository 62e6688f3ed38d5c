#include "responses/input.h"

#include <optional>
#include <utility>

#include "history/history.h"
#include "openai/messages.h"

namespace qnn_llama {
namespace {

void add_line(std::string& text, const std::string& line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

std::string read_part(const Fields& owner, std::string_view key, size_t index) {
  const Fields part =
      owner.item(key, index, {"type", "text", "refusal", "annotations", "logprobs", "parsed"});
  const std::string& type = part.string("type");
  if (type == "refusal") return part.string("refusal");
  for (const char* known :
       {"input_text", "output_text", "reasoning_text", "summary_text", "text"}) {
    if (type == known) return part.string("text");
  }
  Fields::refuse(part.place("type"), cat("is '", type.substr(0, 80), "', which is not supported"),
                 "send only text");
}

// A string, or a list of parts.
std::string read_text(const Fields& owner, std::string_view key) {
  if (!owner[key].is_array()) return owner.string(key);
  std::string text;
  for (size_t i = 0; i < owner.list(key).size(); ++i) add_line(text, read_part(owner, key, i));
  return text;
}

std::string read_optional_text(const Fields& owner, std::string_view key) {
  return owner.find(key) ? read_text(owner, key) : "";
}

// A message may leave its type out, and so may a reference, which has only an id.
std::string type_of(const Json& item) {
  if (!item.is_object()) return "message";  // which is refused as it is read
  const Json* type = item.find("type");
  if (type) return type->is_string() ? type->string() : type->text();
  return item.find("id") && !item.find("role") ? "item_reference" : "message";
}

// A conversation is whole without its reasoning, so a reference to that is only an ignored id.
void check_reference(const Fields& request, size_t index) {
  if (request.item("input", index, {"type"}).string("id").rfind("rs_", 0) == 0) return;
  Fields::refuse(request.place("input", index), "is an item_reference, and nothing is stored",
                 "send the item itself, as clients do when 'store' is false");
}

// Reasoning, text and calls are items of their own. Those that follow each other are one message.
class Conversation {
 public:
  void add(Json message) {
    end_reply();
    messages_.push_back(std::move(message));
  }

  void read_item(const Fields& request, size_t index) {
    const auto item = [&](Fields::Keys known) {
      known.insert(known.end(), {"type", "id", "status"});
      return request.item("input", index, known);
    };
    const std::string type = type_of(request.list("input")[index]);
    if (type == "message") {
      read_message(item({"role", "content"}));
    } else if (type == "reasoning") {
      read_reasoning(item({"content", "summary"}));
    } else if (type == "function_call") {
      read_call(item({"call_id", "name", "arguments", "parsed_arguments"}));
    } else if (type == "function_call_output") {
      read_result(item({"call_id", "output"}));
    } else if (type == "item_reference") {
      check_reference(request, index);
    } else {
      Fields::refuse(request.place("input", index) + ".type",
                     cat("is '", type.substr(0, 80), "', which is not supported"),
                     "use message, reasoning, function_call or function_call_output");
    }
  }

  Json finish() {
    end_reply();
    if (messages_.empty()) Fields::refuse("input", "is empty", "give at least one message");
    return Json::array(std::move(messages_));
  }

 private:
  struct Reply {
    std::string reasoning, content;
    std::vector<Json> calls;
  };

  void read_message(const Fields& item) {
    const std::string& role = item.string("role");
    if (role == "assistant") return add_line(reply().content, read_optional_text(item, "content"));
    if (role != "user" && role != "system" && role != "developer") {
      Fields::refuse(item.place("role"), cat("is '", role.substr(0, 80), "'"),
                     "use system, developer, user or assistant");
    }
    add(text_message(role, read_text(item, "content")));
  }

  void read_reasoning(const Fields& item) {
    std::string text = read_optional_text(item, "content");
    if (text.empty()) text = read_optional_text(item, "summary");
    if (!text.empty()) add_line(reply().reasoning, text);
  }

  void read_call(const Fields& item) {
    const Json function =
        Json::object({{"name", item.string("name")}, {"arguments", item["arguments"]}});
    reply().calls.push_back(Json::object(
        {{"id", item.string("call_id")}, {"type", "function"}, {"function", function}}));
  }

  void read_result(const Fields& item) {
    const Json* output = item.find("output");
    Json message = text_message(
        "tool", output && is_data(*output) ? output->text() : read_optional_text(item, "output"));
    message.set("tool_call_id", item.string("call_id"));
    add(std::move(message));
  }

  Reply& reply() { return reply_ ? *reply_ : reply_.emplace(Reply{}); }

  void end_reply() {
    if (!reply_) return;
    Json message = text_message("assistant", reply_->content);
    if (!reply_->reasoning.empty()) message.set("reasoning_content", reply_->reasoning);
    if (!reply_->calls.empty()) message.set("tool_calls", Json::array(reply_->calls));
    messages_.push_back(std::move(message));
    reply_.reset();
  }

  std::vector<Json> messages_;
  std::optional<Reply> reply_;  // the assistant's message, while items may still join it
};

}  // namespace

Json read_input(const Fields& request) {
  Conversation conversation;
  const std::string instructions = read_optional_text(request, "instructions");
  if (!instructions.empty()) conversation.add(text_message("system", instructions));
  if (request["input"].is_string()) {
    conversation.add(text_message("user", request.string("input")));
  } else {
    for (size_t i = 0; i < request.list("input").size(); ++i) conversation.read_item(request, i);
  }
  return conversation.finish();
}

}  // namespace qnn_llama

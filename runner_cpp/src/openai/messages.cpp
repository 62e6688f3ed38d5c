#include "openai/messages.h"

#include <optional>

#include "history/history.h"

namespace qnn_llama {
namespace {

const Fields::Keys kReasoningKeys = {"reasoning_content", "reasoning", "reasoning_text",
                                     "thinking"};

// Parts are joined by line breaks, as vLLM joins them.
struct Lines {
  void add(const std::string& line) { text ? text->append("\n").append(line) : text.emplace(line); }

  std::optional<std::string> text;
};

struct Said {
  Lines content, reasoning;
};

std::string read_role(const Fields& message) {
  const std::string& role = message.string("role");
  if (role == "developer") return "system";
  if (role == "function") return "tool";
  if (role == "system" || role == "user" || role == "assistant" || role == "tool") return role;
  Fields::refuse(message.place("role"), cat("is '", role.substr(0, 80), "'"),
                 "use system, developer, user, assistant or tool");
}

// A part holds a string under `key`, or a list of text parts, as Mistral's thinking does.
void read_part_text(const Fields& part, std::string_view key, Lines& to) {
  if (!part[key].is_array()) return to.add(part.string(key));
  for (size_t i = 0; i < part.list(key).size(); ++i) {
    to.add(part.item(key, i, {"type", "text"}).string("text"));
  }
}

void read_part(const Fields& part, bool of_assistant, Said& said) {
  const std::string type = part.find("type") ? part.string("type") : "text";
  if (type == "text" || type == "input_text" || type == "output_text") {
    said.content.add(part.string("text"));
  } else if (of_assistant && type == "refusal") {
    said.content.add(part.string("refusal"));
  } else if (of_assistant && (type == "thinking" || type == "reasoning")) {
    const std::string_view key = part.first_of({"thinking", "reasoning", "summary", "text"});
    if (part.find(key)) read_part_text(part, key, said.reasoning);
  } else if (!of_assistant || type != "redacted_thinking") {  // which only its own model can read
    part.expect("type", "text");
  }
}

Said read_content(const Fields& message, const std::string& role) {
  Said said;
  const Json* content = message.find("content");
  const bool may_lack = role == "assistant" || role == "tool" || message.json().member("content");
  if (!content && may_lack) return said;
  if (role == "tool" && is_data(*content)) {
    said.content.add(content->text());
  } else if (content && content->is_array()) {
    for (size_t i = 0; i < content->array().size(); ++i) {
      if (const Json& part = content->array()[i]; part.is_string()) {
        said.content.add(part.string());
        continue;
      }
      read_part(message.item("content", i,
                             {"type", "text", "refusal", "thinking", "reasoning", "summary"},
                             {{"image_url"}, {"input_audio"}, {"file"}}),
                role == "assistant", said);
    }
  } else {
    said.content.add(message.string("content"));
  }
  return said;
}

// Arguments that are no JSON object stay the text that the model wrote, so that it can try again.
Json read_arguments(const Fields& function) {
  const Json* given = function.find("arguments");
  if (!given) return Json::object({});
  if (given->is_object()) return *given;
  if (!given->is_string()) return given->text();
  const std::string& text = given->string();
  if (text.find_first_not_of(" \t\r\n") == text.npos) return Json::object({});
  try {
    const Json parsed = Json::parse(text);
    return parsed.is_object() ? parsed : *given;
  } catch (const Error&) {
    return *given;
  }
}

// OpenAI's client adds `parsed_arguments` to a call that it parses, and `index` to a streamed one.
Json read_call(const Fields& holder, std::string_view key, Json call) {
  const Fields function = holder.object(key, {"name", "arguments", "parsed_arguments"});
  call.set("type", "function");
  call.set("function", Json::object({{"name", function.string("name")},
                                     {"arguments", read_arguments(function)}}));
  return call;
}

std::vector<Json> read_calls(const Fields& message) {
  std::vector<Json> calls;
  const size_t count = message.find("tool_calls") ? message.list("tool_calls").size() : 0;
  for (size_t i = 0; i < count; ++i) {
    const Fields call = message.item("tool_calls", i, {"id", "type", "function", "index"});
    call.expect("type", "function");
    Json id = Json::object({});
    if (call.find("id")) id.set("id", call.string("id"));
    calls.push_back(read_call(call, "function", std::move(id)));
  }
  // A client that sends both forms repeats its call in the old one.
  if (calls.empty() && message.find("function_call")) {
    calls.push_back(read_call(message, "function_call", Json::object({})));
  }
  return calls;
}

// Clients with one type for all roles send the keys of other roles empty.
void refuse_keys(const Fields& message, const Fields::Keys& keys, const char* owner) {
  for (const std::string_view key : keys) {
    const Json* value = message.find(key);
    if (!value || value->text() == R"("")" || value->text() == "[]") continue;
    Fields::refuse(message.place(key), cat("belongs in a message whose role is ", owner));
  }
}

void read_assistant_keys(const Fields& message, Said& said) {
  // A client may send the same reasoning under several names.
  for (const std::string_view key : kReasoningKeys) {
    if (message.find(key) && message[key].is_string() && said.reasoning.text.value_or("").empty()) {
      said.reasoning.text = message.string(key);
    }
  }
  if (!message.find("refusal") || message.string("refusal").empty()) return;
  if (said.content.text == "") said.content.text.reset();
  if (said.content.text != message.string("refusal")) said.content.add(message.string("refusal"));
}

Json read_message(const Fields& message) {
  const std::string role = read_role(message);
  Said said = read_content(message, role);
  if (role != "tool") refuse_keys(message, {"tool_call_id"}, "tool");
  if (role == "assistant") {
    read_assistant_keys(message, said);
  } else {
    refuse_keys(message, kReasoningKeys, "assistant");
    refuse_keys(message, {"tool_calls", "function_call", "refusal"}, "assistant");
  }

  // Templates search and join the content, so they fail on null.
  Json result = text_message(role, said.content.text.value_or(""));
  if (const std::string_view key = message.first_of({"name", "tool_name"}); message.find(key)) {
    result.set("name", message.string(key));
  }
  if (role == "tool" && message.find("tool_call_id")) {
    result.set("tool_call_id", message.string("tool_call_id"));
  }
  if (said.reasoning.text) result.set("reasoning_content", *said.reasoning.text);
  if (role != "assistant") return result;
  // Llama 3's template takes a message with this key for a call, even if the list is empty.
  if (std::vector<Json> calls = read_calls(message); !calls.empty()) {
    result.set("tool_calls", Json::array(std::move(calls)));
  }
  return result;
}

}  // namespace

bool is_data(const Json& result) {
  const auto is_part = [](const Json& item) {
    if (!item.is_object() || !item.find("type")) return item.is_string();
    return item.find("text") || item.find("image_url") || item.find("input_audio") ||
           item.find("file") || item.find("file_id") || item.find("file_data");
  };
  if (!result.is_array()) return !result.is_string();
  return !std::all_of(result.array().begin(), result.array().end(), is_part);
}

Json read_messages(const Fields& request) {
  Fields::Keys keys = {"role",       "content",       "refusal",      "name",  "tool_name",
                       "tool_calls", "function_call", "tool_call_id", "parsed"};
  keys.insert(keys.end(), kReasoningKeys.begin(), kReasoningKeys.end());
  Json messages = Json::array({});
  for (size_t i = 0; i < request.list("messages").size(); ++i) {
    messages.push_back(read_message(request.item("messages", i, keys, {{"audio"}, {"images"}})));
  }
  if (messages.array().empty()) Fields::refuse("messages", "is empty", "give at least one message");
  return messages;
}

}  // namespace qnn_llama

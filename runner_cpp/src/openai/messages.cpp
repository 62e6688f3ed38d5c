#include "openai/messages.h"

namespace qnn_llama {
namespace {

std::string read_role(const Fields& message) {
  const std::string& role = message.string("role");
  if (role == "developer") return "system";
  if (role == "system" || role == "user" || role == "assistant" || role == "tool") return role;
  Fields::refuse(message.place("role"), cat("is '", role.substr(0, 80), "'"),
                 "use system, developer, user, assistant or tool");
}

// Parts are joined by line breaks, as vLLM joins them.
std::string read_content(const Fields& message) {
  if (!message["content"].is_array()) return message.string("content");
  std::string text;
  size_t index = 0;
  for (const Json& item : message.list("content")) {
    const Fields part(message, item, message.place("content", index), {"type", "text"},
                      {{"image_url"}, {"input_audio"}, {"file"}, {"refusal"}});
    part.expect("type", "text");
    text += (index++ ? "\n" : "") + part.string("text");
  }
  return text;
}

Json read_arguments(const Fields& function) {
  Json arguments = function["arguments"];
  const std::string place = function.place("arguments");
  if (arguments.is_string()) {
    const std::string& text = arguments.string();
    try {
      arguments = Json::parse(text.empty() ? "{}" : text);
    } catch (const Error& error) {
      Fields::refuse(place, cat("holds ", error.cause()));
    }
  }
  if (!arguments.is_object()) Fields::refuse(place, "is not a JSON object");
  return arguments;
}

// OpenAI's client adds `index` to a streamed call, and `parsed_arguments` to one that it parses.
Json read_call(const Fields& message, const Json& json, const std::string& place) {
  const Fields call(message, json, place, {"id", "type", "function", "index"});
  call.expect("type", "function");
  const Fields function(call, call["function"], call.place("function"),
                        {"name", "arguments", "parsed_arguments"});
  Json result = Json::object({});
  if (call.find("id")) result.set("id", call.string("id"));
  result.set("type", "function");
  result.set("function", Json::object({{"name", function.string("name")},
                                       {"arguments", read_arguments(function)}}));
  return result;
}

Json read_message(const Fields& request, const Json& json, const std::string& place) {
  const Fields message(
      request, json, place,
      {"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id", "parsed"},
      {{"refusal"}, {"audio"}, {"function_call"}, {"annotations", "[]"}});
  const std::string role = read_role(message);
  const auto has = [&](const char* key, const char* owner) {
    if (message.find(key) && role != owner) {
      Fields::refuse(message.place(key), cat("belongs in a message whose role is ", owner));
    }
    return message.find(key);
  };
  // Templates search and join the content, so they fail on null.
  const bool silent = role == "assistant" && !message.find("content");
  Json result = text_message(role, silent ? "" : read_content(message));
  if (message.find("name")) result.set("name", message.string("name"));
  if (has("tool_call_id", "tool")) result.set("tool_call_id", message.string("tool_call_id"));
  if (has("reasoning_content", "assistant")) {
    result.set("reasoning_content", message.string("reasoning_content"));
  }
  if (has("tool_calls", "assistant")) {
    Json calls = Json::array({});
    for (const Json& call : message.list("tool_calls")) {
      calls.push_back(read_call(message, call, message.place("tool_calls", calls.array().size())));
    }
    // Llama 3's template takes a message with this key for a call, even if the list is empty.
    if (!calls.array().empty()) result.set("tool_calls", std::move(calls));
  }
  return result;
}

}  // namespace

Json read_messages(const Fields& request) {
  Json messages = Json::array({});
  for (const Json& message : request.list("messages")) {
    messages.push_back(
        read_message(request, message, request.place("messages", messages.array().size())));
  }
  if (messages.array().empty()) Fields::refuse("messages", "is empty", "give at least one message");
  return messages;
}

}  // namespace qnn_llama

// The repairs for templates that insist on a form of tools, calls and results.
#include <map>
#include <utility>

#include "base/xxh64.h"
#include "history/repairs.h"

namespace qnn_llama::repairs {
namespace {

// Mistral's templates take only ids of these characters.
constexpr std::string_view kIdCharacters =
    "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

// Lets `change` edit the value of a key, if the object has one.
template <typename Change>
void edit(Json& object, const std::string& key, Change change) {
  if (!object.is_object() || !object.find(key)) return;
  Json value = object[key];
  change(value);
  object.set(key, std::move(value));
}

// The same for each item of a list.
template <typename Change>
void edit_items(Json& list, Change change) {
  if (!list.is_array()) return;
  std::vector<Json> items = list.array();
  for (Json& item : items) change(item);
  list = Json::array(std::move(items));
}

template <typename Change>
void edit_members(Json& object, Change change) {
  if (!object.is_object()) return;
  Json::Members members;
  for (const Json& value : object.members())
    change(members.emplace_back(value.key(), value).second);
  object = Json::object(std::move(members));
}

template <typename Change>
void edit_calls(Json& message, Change change) {
  edit(message, "tool_calls", [&](Json& calls) { edit_items(calls, change); });
}

void set_if_absent(Json& object, const std::string& key, Json value) {
  if (object.is_object() && !object.find(key)) object.set(key, std::move(value));
}

void complete_properties(Json& schema);

void complete_parameter(Json& schema) {
  if (schema.is_bool()) schema = Json::object({});
  set_if_absent(schema, "type", "any");
  set_if_absent(schema, "description", "");
  complete_properties(schema);
}

void complete_properties(Json& schema) {
  edit(schema, "items", complete_parameter);
  edit(schema, "properties",
       [](Json& properties) { edit_members(properties, complete_parameter); });
}

void simplify_type(Json& schema) {
  if (!schema.is_object()) return;
  constexpr std::string_view kUsual = R"("string" "number" "integer" "boolean" "array" "object")";
  if (const Json* type = schema.find("type"); type && kUsual.find(type->text()) == kUsual.npos) {
    Json options = type->is_array() ? *type : Json::array(std::vector<Json>(1, *type));
    edit_items(options, [](Json& name) { name = Json::object({{"type", name}}); });
    schema.erase("type");
    set_if_absent(schema, "anyOf", std::move(options));
  }
  edit(schema, "items", simplify_type);
  edit(schema, "additionalProperties", simplify_type);
  edit(schema, "properties", [](Json& properties) { edit_members(properties, simplify_type); });
}

// The same id always gives the same, so a growing history keeps its cache.
std::string short_id(const std::string& id) {
  if (id.size() == kShortIdSize && id.find_first_not_of(kIdCharacters) == id.npos) return id;
  std::string result;
  for (uint64_t hash = xxh64(id); result.size() < kShortIdSize; hash /= kIdCharacters.size()) {
    result += kIdCharacters[hash % kIdCharacters.size()];
  }
  return result;
}

const std::string& name_of(const Json& call) { return call["function"]["name"].string(); }

// For each call of the message at `at`, its result among those right after that message, or null.
// Results are matched by id, then by name, and then in their order.
std::vector<Json*> find_results(Messages& messages, size_t at) {
  const std::vector<Json>& calls = calls_of(messages[at]);
  std::vector<Json*> found(calls.size()), left;
  if (calls.empty()) return found;
  while (++at < messages.size() && has_role(messages[at], "tool")) left.push_back(&messages[at]);

  const auto match = [&](auto key_of_call, auto key_of_result) {
    std::multimap<std::string, size_t> waiting;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (!found[i]) waiting.emplace(key_of_call(calls[i]), i);
    }
    for (Json* result : std::exchange(left, {})) {
      const std::string key = key_of_result(*result);
      const auto call = waiting.lower_bound(key);
      if (key.empty() || call == waiting.end() || call->first != key) {
        left.push_back(result);
      } else {
        found[waiting.extract(call).mapped()] = result;
      }
    }
  };
  const auto any = [](const Json&) { return "any"; };
  match([](const Json& call) { return text_at(call, "id"); },
        [](const Json& result) { return text_at(result, "tool_call_id"); });
  match(name_of, [](const Json& result) { return text_at(result, "name"); });
  match(any, any);
  return found;
}

}  // namespace

void complete_tools(History& history) {
  edit_items(history.tools, [](Json& tool) {
    set_if_absent(tool, "type", "function");
    edit(tool, "function", [](Json& function) {
      set_if_absent(function, "description", "");
      set_if_absent(function, "parameters", Json::object({}));
      edit(function, "parameters", [](Json& parameters) {
        set_if_absent(parameters, "type", "object");
        set_if_absent(parameters, "properties", Json::object({}));
      });
    });
  });
}

void complete_parameters(History& history) {
  edit_items(history.tools, [](Json& tool) {
    edit(tool, "function", [](Json& function) {
      edit(function, "parameters", [](Json& parameters) {
        set_if_absent(parameters, "required", Json::array({}));
        complete_properties(parameters);
      });
    });
  });
}

void simplify_types(History& history) {
  edit_items(history.tools, [](Json& tool) {
    edit(tool, "function", [](Json& function) { edit(function, "parameters", simplify_type); });
  });
}

void wrap_broken_arguments(History& history) {
  for (Json& message : history.messages) {
    edit_calls(message, [](Json& call) {
      edit(call, "function", [](Json& function) {
        edit(function, "arguments", [](Json& arguments) {
          if (!arguments.is_object()) arguments = Json::object({{"arguments", arguments}});
        });
      });
    });
  }
}

void name_results(History& history) {
  Messages& messages = history.messages;
  for (size_t at = 0; at < messages.size(); ++at) {
    const std::vector<Json*> results = find_results(messages, at);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i]) set_if_absent(*results[i], "name", name_of(calls_of(messages[at])[i]));
    }
    if (has_role(messages[at], "tool")) set_if_absent(messages[at], "name", "");  // it has no call
  }
}

// A call without an id gets one from its place in the history.
void shorten_call_ids(History& history) {
  Messages& messages = history.messages;
  for (size_t at = 0; at < messages.size(); ++at) {
    Json& message = messages[at];
    const std::vector<Json*> results = find_results(messages, at);
    size_t index = 0;
    edit_calls(message, [&](Json& call) {
      const std::string id = short_id(call.find("id") ? call["id"].string() : cat(at, ".", index));
      call.set("id", id);
      if (Json* result = results[index++]) result->set("tool_call_id", id);
    });
    if (has_role(message, "tool")) {
      message.set("tool_call_id", short_id(text_at(message, "tool_call_id")));
    }
  }
}

// Text beside the calls goes first, in a message of its own, since such templates leave it out.
void split_calls(History& history) {
  Messages given = std::exchange(history.messages, {});
  for (size_t at = 0; at < given.size(); ++at) {
    if (given[at].is_null()) continue;  // a result that has moved
    if (calls_of(given[at]).size() < 2) {
      history.messages.push_back(std::move(given[at]));
      continue;
    }
    Json next = given[at];
    next.erase("tool_calls");
    const Json silent = text_message("assistant", "");
    if (!text_at(next, "content").empty()) history.messages.push_back(std::exchange(next, silent));
    const std::vector<Json*> results = find_results(given, at);
    for (size_t i = 0; i < results.size(); ++i) {
      next.set("tool_calls", Json::array(std::vector<Json>(1, calls_of(given[at])[i])));
      history.messages.push_back(std::exchange(next, silent));
      if (results[i]) history.messages.push_back(std::exchange(*results[i], {}));
    }
  }
}

// For a model without tools: a call is a line of JSON in a reply, and a result a user's message.
void write_calls_as_text(History& history) {
  bool changed = false;
  for (Json& message : history.messages) {
    if (has_role(message, "tool")) {
      message = text_message("user", text_at(message, "content"));
      changed = true;
    } else if (!calls_of(message).empty()) {
      std::string text = text_at(message, "content");
      for (const Json& call : calls_of(message)) {
        text += (text.empty() ? "" : "\n") + call["function"].text();
      }
      message.set("content", std::move(text));
      message.erase("tool_calls");
      changed = true;
    }
  }
  if (changed) add_missing_turns(history);
}

}  // namespace qnn_llama::repairs

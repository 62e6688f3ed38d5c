#include "history/repaired.h"

#include <charconv>
#include <cstdint>
#include <utility>

#include "history/repairs.h"

namespace qnn_llama {
namespace {

using Repair = void (*)(History&);
using Repairs = std::vector<Repair>;

// In the order in which they are applied. Where two would each do, the earlier is chosen.
constexpr Repair kRepairs[] = {
    repairs::complete_tools,
    repairs::complete_parameters,
    repairs::simplify_types,
    repairs::wrap_broken_arguments,
    repairs::name_results,
    repairs::shorten_call_ids,
    repairs::split_calls,
    repairs::join_system_prompts,
    repairs::give_later_system_messages_to_user,
    repairs::join_turns,
    repairs::add_missing_turns,
    repairs::give_system_prompt_to_user,
    repairs::write_calls_as_text,
};

History after_repairs(const Repairs& repairs, History history) {
  for (const Repair repair : repairs) repair(history);
  return history;
}

// The history with a numbered label in place of each text that must reach the model. Reasoning and
// the text beside a call get none, since templates leave those out on purpose.
class Outline {
 public:
  explicit Outline(History history) : history_(std::move(history)) {
    for (Json& message : history_.messages) {
      std::vector<Json> calls = calls_of(message);
      for (Json& call : calls) {
        Json function = call["function"];
        label(function, "name");
        label(function, "arguments");  // if they are broken, and so a string
        call.set("function", std::move(function));
      }
      calls.empty() ? label(message, "content")
                    : message.set("tool_calls", Json::array(std::move(calls)));
    }
  }

  // How many texts the template leaves out after these repairs, or SIZE_MAX if it refuses.
  size_t count_lost(const Repairs& repairs, const WriteHistory& write) const {
    std::string text;
    try {
      text = write(after_repairs(repairs, history_));
    } catch (const Error& error) {
      if (error.code() != Code::kInvalidArgument) throw;
      return SIZE_MAX;
    }
    std::vector<bool> lost(labels_, true);
    for (size_t at = 0; (at = text.find(kLabelStart, at)) != text.npos;) {
      at += kLabelStart.size();
      size_t number = labels_;
      std::from_chars(text.data() + at, text.data() + text.size(), number);
      if (number < labels_) lost[number] = false;
    }
    return std::count(lost.begin(), lost.end(), true);
  }

  // The repairs that change anything, if all are applied.
  Repairs applicable() const {
    const auto spelt = [](const History& history) {
      std::string text = history.tools.text();
      for (const Json& message : history.messages) text += message.text();
      return text;
    };
    Repairs found;
    History history = history_;
    std::string before = spelt(history);
    for (const Repair repair : kRepairs) {
      repair(history);
      std::string after = spelt(history);
      if (after != before) found.push_back(repair);
      before = std::move(after);
    }
    return found;
  }

 private:
  static constexpr std::string_view kLabelStart = "90715-";  // no escaping or casing changes it

  void label(Json& object, const char* key) {
    const Json* text = object.find(key);
    if (!text || !text->is_string()) return;
    if (text->string().find_first_not_of(" \t\r\n") == std::string::npos) return;
    object.set(key, std::string(kLabelStart) + std::to_string(labels_++) + ".");
  }

  History history_;
  size_t labels_ = 0;
};

}  // namespace

History repaired(History history, const WriteHistory& write) {
  const Outline outline(history);
  const size_t lost_as_given = outline.count_lost({}, write);
  if (lost_as_given == 0) return history;

  // Starts with all repairs, and takes back each that the template can do without.
  Repairs chosen = outline.applicable();
  size_t lost = outline.count_lost(chosen, write);
  for (size_t i = chosen.size(); i-- > 0;) {
    Repairs fewer = chosen;
    fewer.erase(fewer.begin() + i);
    if (const size_t count = outline.count_lost(fewer, write); count <= lost) {
      chosen = std::move(fewer);
      lost = count;
    }
  }
  if (lost >= lost_as_given) return history;
  return after_repairs(chosen, std::move(history));
}

}  // namespace qnn_llama

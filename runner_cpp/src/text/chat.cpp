// Export checks the template against llm/text/chat_layout.py, the same rendering in Python.
#include "text/chat.h"

#include <algorithm>
#include <iomanip>
#include <locale>
#include <map>
#include <sstream>

#include "base/error.h"
#include "text/utf8.h"

namespace qnn_llama {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDateDirectives = "aAbBdejmyY%";

[[noreturn]] void fail_damaged(const std::string& key) {
  throw Error(Code::kBadFile, cat("the chat format is damaged: bad '", key, "'"),
              "copy the file again, or export it again");
}

std::string read_text(const Json& json) {
  if (utf8::repaired(json.string()) != json.string()) fail_damaged(json.key());
  return json.string();
}

std::string read_pattern(const Json& json) {
  const std::string text = read_text(json);
  for (size_t at = text.find('%'); at != kNowhere; at = text.find('%', at + 2)) {
    if (kDateDirectives.find(text[at + 1]) == kNowhere) fail_damaged(json.key());
  }
  return text;
}

// How a template cuts an assistant's message into its reasoning and its answer.
struct Reasoning {
  explicit Reasoning(const Json& json)
      : open(read_text(json["open"])),
        close(read_text(json["close"])),
        strip(read_text(json["strip"])) {
    if (const Json* text = json.find("between")) between = read_pattern(*text);
  }

  std::string open, close, strip;
  std::optional<std::string> between;  // without it the reasoning is dropped
};

struct Turn {
  explicit Turn(const Json& json)
      : before(read_pattern(json["before"])),
        strip_left(read_text(json["strip_left"])),
        strip_right(read_text(json["strip_right"])),
        strip_before(json["strip_before"].boolean()) {
    if (const Json* cut = json.find("reasoning")) reasoning.emplace(*cut);
  }

  std::string before, strip_left, strip_right;
  bool strip_before;
  std::optional<Reasoning> reasoning;
};

struct Layout {
  explicit Layout(const Json& json) : skip_empty_system(json["skip_empty_system"].boolean()) {
    for (const Json& turn : json["turns"].members()) turns.emplace(turn.key(), turn);
    for (const Json& end : json["ends"].members()) ends.emplace(end.key(), read_pattern(end));
    for (const char* name : {"first_user", "assistant", "user"}) {
      if (turns.count(name) == 0) fail_damaged("turns");
    }
    if (ends.count("user_prompt") == 0) fail_damaged("ends");
  }

  bool accepts_system_prompt() const { return turns.count("system") != 0; }

  std::map<std::string, Turn> turns;
  std::map<std::string, std::string> ends;
  bool skip_empty_system;
};

// Python's str.lstrip and str.rstrip.
std::string_view strip_left(std::string_view text, std::string_view characters) {
  while (!text.empty()) {
    size_t size = 0;
    utf8::next(text, size);
    if (characters.find(text.substr(0, size)) == kNowhere) break;
    text.remove_prefix(size);
  }
  return text;
}

std::string_view strip_right(std::string_view text, std::string_view characters) {
  while (!text.empty()) {
    size_t last = text.size();
    utf8::previous(text, last);
    if (characters.find(text.substr(last)) == kNowhere) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string_view after_last(std::string_view text, std::string_view mark) {
  const size_t at = text.rfind(mark);
  return at == kNowhere ? text : text.substr(at + mark.size());
}

// The conversation as one text, so that tokens can span a message and the template's own words.
class Transcript {
 public:
  explicit Transcript(const std::tm& date) : date_(date) {}

  void add_turn(const Turn& turn, std::string_view message) {
    const size_t start = text_.size();
    add_pattern(turn.before);
    if (const auto& cut = turn.reasoning) {
      std::string_view thought;
      if (const size_t close = message.find(cut->close); close != kNowhere) {
        thought = after_last(message.substr(0, close), cut->open);
        message = strip_left(after_last(message, cut->close), cut->strip);
      }
      if (cut->between) {
        add_quoted(strip_right(strip_left(thought, cut->strip), cut->strip));
        add_pattern(*cut->between);
      }
    }
    message = strip_right(strip_left(message, turn.strip_left), turn.strip_right);
    if (turn.strip_before && message.empty()) {
      const size_t kept = std::max(start, quoted_.empty() ? 0 : quoted_.back().end);
      text_.resize(kept +
                   strip_right(std::string_view(text_).substr(kept), turn.strip_right).size());
    }
    add_quoted(message);
  }

  void add_pattern(const std::string& pattern) {
    std::ostringstream text;
    text.imbue(std::locale::classic());  // English, whatever the app's locale
    text << std::put_time(&date_, pattern.c_str());
    text_ += text.str();
  }

  std::vector<int32_t> encode(const Tokenizer& tokenizer,
                              const std::vector<int32_t>& reserved) const {
    return tokenizer.encode_quoted(text_, quoted_, reserved);
  }

 private:
  void add_quoted(std::string_view text) {
    if (!text.empty()) quoted_.push_back({text_.size(), text_.size() + text.size()});
    text_ += text;
  }

  const std::tm date_;
  std::string text_;
  std::vector<TextRange> quoted_;
};

std::string role_name(Role role) {
  return role == Role::kSystem ? "system" : role == Role::kUser ? "user" : "assistant";
}

void check_order(const std::vector<Message>& messages) {
  const char* fix = "give an optional system prompt, then user and assistant messages in turn";
  if (messages.empty()) throw Error(Code::kInvalidArgument, "the conversation is empty", fix);
  const size_t first_user = messages[0].role == Role::kSystem ? 1 : 0;
  for (size_t i = first_user; i < messages.size(); ++i) {
    const Role due = (i - first_user) % 2 == 0 ? Role::kUser : Role::kAssistant;
    if (messages[i].role == due) continue;
    throw Error(Code::kInvalidArgument,
                cat("message ", i + 1, " has the role ", role_name(messages[i].role), ", not ",
                    role_name(due)),
                fix);
  }
}

// `first` is the index of the first message that is written.
std::string turn_name(const std::vector<Message>& messages, size_t first, size_t index) {
  const Role role = messages[index].role;
  if (role == Role::kUser && index == first) return "first_user";
  if (role == Role::kUser && messages[index - 1].role == Role::kSystem) return "user_after_system";
  if (role == Role::kAssistant && index + 1 == messages.size()) return "last_assistant";
  return role_name(role);
}

}  // namespace

struct ChatFormat::Layouts {
  explicit Layouts(const Json& json) : standard(json["default"]) {
    if (const Json* layout = json.find("thinking")) thinking.emplace(*layout);
    if (const Json* layout = json.find("no_thinking")) no_thinking.emplace(*layout);
    for (const Json& id : json["reserved_ids"].array()) reserved_ids.push_back(id.integer(0));
    if (const Json* words = json.find("system_switches")) {
      for (const Json& word : words->array()) system_switches.push_back(read_text(word));
    }
    if (const auto& cut = standard.turns.at("assistant").reasoning) marks = {cut->open, cut->close};
  }

  const Layout& choose(std::optional<bool> think) const {
    if (!think) return standard;
    const std::optional<Layout>& special = *think ? thinking : no_thinking;
    return special ? *special : standard;
  }

  Layout standard;
  std::optional<Layout> thinking, no_thinking;  // only where they differ from the standard
  std::vector<int32_t> reserved_ids;
  std::optional<ThinkingFormat> marks;
  std::vector<std::string> system_switches;  // words on which the template leaves its layout
};

std::tm today() {
  const std::time_t now = std::time(nullptr);
  std::tm date{};
  localtime_r(&now, &date);
  return date;
}

ChatFormat::ChatFormat(const Json& chat) : layouts_(std::make_unique<Layouts>(chat)) {}
ChatFormat::ChatFormat(ChatFormat&&) noexcept = default;
ChatFormat& ChatFormat::operator=(ChatFormat&&) noexcept = default;
ChatFormat::~ChatFormat() = default;

bool ChatFormat::accepts_system_prompt() const {
  return layouts_->standard.accepts_system_prompt();
}

const ToolFormat& ChatFormat::tool_format() const {
  throw Error(Code::kInvalidArgument, "this file's chat format has no tools",
              "export the model again");
}

const std::optional<ThinkingFormat>& ChatFormat::thinking() const { return layouts_->marks; }

std::vector<int32_t> ChatFormat::encode(const Tokenizer& tokenizer, const Json& messages,
                                        const Json& tools, const ChatOptions& options) const {
  if (!tools.is_null() && !tools.array().empty()) tool_format();
  std::vector<Message> plain;
  for (const Json& message : messages.array()) {
    const std::string& role = message["role"].string();
    if (role == "tool" || message.find("tool_calls")) tool_format();
    const Json* content = message.find("content");
    plain.push_back({role == "system" ? Role::kSystem
                     : role == "user" ? Role::kUser
                                      : Role::kAssistant,
                     content ? content->string() : ""});
  }
  return encode(tokenizer, plain, options);
}

bool ChatFormat::has_thinking_switch() const { return layouts_->thinking || layouts_->no_thinking; }

std::vector<int32_t> ChatFormat::encode(const Tokenizer& tokenizer,
                                        const std::vector<Message>& messages,
                                        const ChatOptions& options) const {
  check_order(messages);
  const Layout& layout = layouts_->choose(options.thinking);
  const bool has_system = messages[0].role == Role::kSystem;
  if (has_system && !layout.accepts_system_prompt()) {
    throw Error(Code::kInvalidArgument, "this model's chat template takes no system prompt",
                "put the instructions into the first user message");
  }
  for (const std::string& word : layouts_->system_switches) {
    if (!has_system || messages[0].text.find(word) == kNowhere) continue;
    throw Error(Code::kInvalidArgument,
                cat("this model's chat template takes '", word,
                    "' in a system prompt for a switch, which the runner does not have"),
                "take it out of the system prompt; to turn thinking off, use --no-think");
  }
  const auto part = [&](const auto& parts, const std::string& name) -> const auto& {
    if (const auto found = parts.find(name); found != parts.end()) return found->second;
    throw Error(
        Code::kInvalidArgument,
        cat("this model's chat format cannot end with the ", role_name(messages.back().role),
            " message", options.generation_prompt ? " and a generation prompt" : ""),
        "end the conversation with a user message and a generation prompt");
  };

  const bool skips =
      layout.skip_empty_system && has_system && messages[0].text.empty() && messages.size() > 1;
  const size_t first = skips ? 1 : 0;
  Transcript transcript(options.date ? *options.date : today());
  for (size_t i = first; i < messages.size(); ++i) {
    transcript.add_turn(part(layout.turns, turn_name(messages, first, i)),
                        utf8::repaired(messages[i].text));
  }
  const char* suffix = options.generation_prompt ? "_prompt" : "";
  transcript.add_pattern(part(layout.ends, role_name(messages.back().role) + suffix));
  return transcript.encode(tokenizer, layouts_->reserved_ids);
}

}  // namespace qnn_llama

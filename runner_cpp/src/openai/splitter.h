// Splits the text of a reply, as it comes, into reasoning, content and tool calls.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "prompt/chat.h"

namespace qnn_llama {

// Drops only marks and the white space around them: a call that is malformed, cut short or for an
// unknown tool is content. The result does not depend on how the text is cut into pieces.
class ReplySplitter {
 public:
  struct Sink {
    virtual ~Sink() = default;
    virtual void add_reasoning(std::string_view text) = 0;
    virtual void add_content(std::string_view text) = 0;
    virtual void add_call(const std::string& name, const std::string& arguments) = 0;
  };

  // The formats are null where the reply can have no such part, and must outlive the splitter.
  struct Marks {
    const ThinkingFormat* thinking = nullptr;
    bool thinking_open = false;  // the prompt has opened the reasoning
    const ToolFormat* tools = nullptr;
    std::vector<std::string> tool_names;
    // The reply is either JSON content or calls. Only a call that starts with its name was held to
    // its tool's schema, so other JSON is content however much it looks like a call.
    bool content_is_json = false;
  };

  ReplySplitter(Marks marks, Sink& sink);

  // Takes whole characters. Text that may yet grow into a mark is held back, as is a call until it
  // is whole.
  void push(std::string_view text);
  // Passes on all that was held back.
  void finish();

  bool in_reasoning() const { return state_ == State::kReasoning; }
  bool in_call() const { return state_ == State::kCall; }
  // Whether a token with this text is part of a mark.
  bool is_in_mark(std::string_view token) const;

 private:
  enum class State { kStart, kReasoning, kContent, kCall };

  // Each returns whether it has reached the end of its part.
  bool read_start();
  bool read_reasoning();
  bool read_content();
  bool read_call();

  size_t certain_before(std::string_view mark) const;
  size_t find_close();
  bool pass_call(std::string_view json);
  std::string take(size_t size);
  void pass_content(size_t size);

  const Marks marks_;
  Sink& sink_;
  State state_;
  std::string held_;
  bool finished_ = false;
  bool trim_;  // white space is dropped until the part's text starts
  bool has_content_ = false, has_call_ = false;

  // Within a call: where its JSON starts in `held_`, and how far that has been searched.
  size_t body_ = 0, searched_ = 0;
  bool in_string_ = false;
};

}  // namespace qnn_llama

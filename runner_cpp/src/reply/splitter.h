// Splits the text of a reply, as it comes, into reasoning, content and tool calls.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "masks/call_matcher.h"
#include "prompt/chat.h"

namespace qnn_llama {

// Drops only marks and the white space around them: what is no call of an offered tool is text.
// The result does not depend on how the text is cut into pieces.
class ReplySplitter {
 public:
  struct Sink {
    virtual ~Sink() = default;
    virtual void add_reasoning(std::string_view text) = 0;
    virtual void add_content(std::string_view text) = 0;
    virtual void begin_call(const std::string& name) = 0;
    virtual void add_arguments(std::string_view json) = 0;  // of the latest call
  };

  // The pointers are null where the reply can have no such part, and must outlive the splitter.
  struct Form {
    const ThinkingFormat* thinking = nullptr;
    bool thinking_open = false;  // the prompt has opened the reasoning
    const schema::CallRules* calls = nullptr;
    bool content_is_json = false;  // then the reply is either that or calls
    bool content_open = false;     // the prompt has begun the content
    bool continues = false;        // from the prompt's text, so leading white space counts
    // Passes on arguments as they come. Otherwise a call waits until it is whole, and one that is
    // cut short is content.
    bool streams_calls = false;
  };

  ReplySplitter(const Form& form, Sink& sink);

  // Takes whole characters. Text that may yet grow into a mark or a call is held back.
  void push(std::string_view text);
  // Passes on all that was held back.
  void finish();

  bool in_reasoning() const { return part_ == Part::kReasoning; }
  // Whether the reasoning has ended, and only white space has followed it.
  bool awaits_answer() const;
  bool in_call() const { return call_ && part_ != Part::kUnmarked; }
  // Whether a token with this text is part of a mark.
  bool is_in_mark(std::string_view token) const;

 private:
  enum class Part { kStart, kReasoning, kAnswerStart, kUnmarked, kContent, kAfterCall };

  // Text that is being read as calls. It stays in `held_` until that is certain.
  struct Attempt {
    size_t mark_end;  // in `held_`
    size_t read;      // the same
    schema::CallMatcher::State state{};
    size_t begun = 0, sent = 0;  // the calls that the sink has, and bytes of the last's arguments
    bool in_fence = false;       // an earlier call's fence is still to be closed
  };

  // Each returns whether it has reached the end of its part.
  bool read_part();
  bool read_start();
  bool read_reasoning();
  bool read_answer_start();
  bool read_unmarked();
  bool read_content();
  bool read_call();
  bool read_after_call();

  void attempt(size_t mark_end, CallSyntax syntax, schema::Node root);
  void pass_calls();
  size_t certain_before(std::string_view mark) const;
  void pass_text(size_t size);

  const Form form_;
  const std::string call_open_;  // empty if no mark opens a call
  Sink& sink_;
  Part part_;
  std::string held_;
  bool finished_ = false;
  bool trim_;  // white space is dropped until the part's text starts
  bool has_thought_ = false, has_content_, has_call_ = false, tried_bare_call_ = false;

  std::optional<schema::JsonMatcher> json_;
  std::optional<schema::CallMatcher> matcher_;
  std::optional<Attempt> call_;
  std::vector<schema::CallText> calls_;  // of the attempt
};

}  // namespace qnn_llama

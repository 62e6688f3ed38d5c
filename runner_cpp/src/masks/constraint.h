// Keeps a reply within its rules, by saying which tokens may come next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/token_mask.h"
#include "masks/call_matcher.h"
#include "masks/rules.h"
#include "tokenizer/tokenizer.h"

namespace qnn_llama {

// Keep one for a session: it makes its tables of the vocabulary in the first start(), and compiles
// schemas only when they differ from those of the last reply.
class Constraint {
 public:
  // Costs nothing yet. `tokenizer` must outlive this object.
  Constraint(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop_ids);
  ~Constraint();

  // Begins a reply. Throws Error(Code::kInvalidArgument) for a schema that is too large, for a
  // strict one that cannot be enforced or fits nothing, and for a tool choice that names no tool.
  void start(const ReplyRules& rules);

  // The keywords of the reply's schemas that are not enforced, a line for each.
  const std::vector<std::string>& unenforced() const;

  // The calls that the reply may make, until the next start(); null if none.
  const schema::CallRules* calls() const;

  // The tokens that may come next, until the next call; null if all may.
  const TokenMask* allowed();
  // Whether a string or a number is being written.
  bool in_scalar() const;
  // Narrows allowed() to the tokens that end that scalar where `wanted` would, if `wanted` is
  // forbidden only for what follows, as with the `",` before an argument that the tool lacks. The
  // model's next choice might else be to go on, and spoil a value that it had finished.
  void keep_end_of_scalar(int32_t wanted);
  // Moves past one of them, other than a stop id.
  void accept(int32_t id);
  // Writes up to `limit` tokens that spell what must come next, and returns their number. They are
  // guesses, since the model may cut that text into other tokens, or space it differently.
  size_t forced(int32_t* out, size_t limit);

 private:
  class Reply;

  const Tokenizer& tokenizer_;
  const int vocab_size_;
  const std::vector<int32_t> stop_ids_;
  std::unique_ptr<Reply> reply_;
};

}  // namespace qnn_llama

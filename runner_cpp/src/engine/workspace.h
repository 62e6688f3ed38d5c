// A session's buffers, and the methods bound to them. Checks the manifest against the methods' own
// sizes, so that nothing later reads or writes out of bounds.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/kv_cache.h"
#include "engine/program.h"
#include "file/manifest.h"

namespace qnn_llama {

struct BoundMethod {
  Method* method;
  std::vector<char*> inputs;
  std::vector<char*> outputs;

  void prepare() const { method->prepare(inputs.data(), outputs.data()); }
  void run(int rows) const { method->run_rows(rows, inputs.data(), outputs.data()); }
};

// A `rows:` buffer, and the section that fills it.
struct PositionRows {
  char* buffer;
  std::string_view table;
  size_t row_bytes;
};

struct BoundStep {
  void set_token(int row, int32_t id, int position) const;

  int32_t* ids;
  char* mask = nullptr;   // the opening step has none
  size_t mask_bytes = 0;  // of one element
  // For recurrent layers. A step that returns the whole state has no taps.
  uint16_t *ancestors = nullptr, *taps = nullptr;
  int piece = 0;  // the tokens in a row of `ancestors`
  std::vector<PositionRows> rows;
  std::vector<BoundMethod> calls;
  const char* output;
};

class Workspace {
 public:
  Workspace(const Manifest& manifest, Program& program);

  // An empty one in these buffers.
  KvCache cache(const Manifest& manifest) const;
  char* buffer(const std::string& name) const { return block_.get() + offsets_.at(name); }

  std::map<const Step*, BoundStep> steps;  // for each of the manifest's, and its opening step
  std::vector<BoundMethod> heads;          // as in the manifest; all share their buffers
  size_t hidden_bytes;                     // of a row of a step's output
  std::string notes;  // lines for the user on what makes the session slower than it should be

 private:
  using Sizes = std::map<std::string, size_t>;

  void allocate(const Sizes& sizes, Allocator& allocator);
  BoundStep bind(const Step& step, const Sizes& sizes, const Manifest& manifest, Program& program);

  std::shared_ptr<char> block_;
  Sizes offsets_;
};

}  // namespace qnn_llama

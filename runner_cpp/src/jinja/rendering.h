// The limits of one rendering, and its errors. A template is a program from anyone, so every
// operation on texts and values is counted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace qnn_llama::jinja {

inline constexpr size_t kMaxSteps = size_t{1} << 22;
inline constexpr size_t kCharactersPerStep = 16;           // that are copied or compared
inline constexpr size_t kMaxCharacters = size_t{1} << 22;  // of any one text, the output too
inline constexpr int kMaxValueDepth = 80;

// Texts and values may be made and used only while one of these lives in their thread.
class Rendering {
 public:
  // `printable` holds the code points at which Python's str.isprintable changes, from false.
  // `marks` are those of calls, results and reasoning. Both must outlive this object.
  Rendering(const std::vector<uint32_t>& printable, const std::vector<std::string>& marks,
            size_t steps = kMaxSteps);
  Rendering(const Rendering&) = delete;
  ~Rendering();

  static void count_characters(size_t count);
  static void count_steps(size_t count) { count_characters(count * kCharactersPerStep); }
  static bool is_printable(uint32_t code);
  static bool holds_mark(std::string_view text);

 private:
  const std::vector<uint32_t>& printable_;
  const std::vector<std::string>& marks_;
  size_t characters_left_;
};

// Both throw Error(Code::kInvalidArgument): the first where Jinja would fail too, the second for a
// part of Jinja or Python that is missing here.
[[noreturn]] void fail(const std::string& why);
[[noreturn]] void fail_unsupported(const std::string& what);

}  // namespace qnn_llama::jinja

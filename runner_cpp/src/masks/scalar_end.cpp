#include "masks/scalar_end.h"

#include <optional>
#include <utility>
#include <vector>

namespace qnn_llama::schema {
namespace {

using State = ReplyMatcher::State;

bool is_delimiter(char byte) { return byte == ',' || byte == '}' || byte == ']'; }

// The bytes before the delimiter that follows the scalar.
std::optional<std::string_view> rest_of_scalar(ReplyMatcher& matcher, State state,
                                               std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); ++at) {
    const bool delimits = is_delimiter(bytes[at]) && !state.json.in_string();
    // A space ends a number as any delimiter would.
    if (!matcher.step(state, delimits ? ' ' : bytes[at])) break;
    if (delimits) return bytes.substr(0, at);
  }
  return std::nullopt;
}

}  // namespace

void allow_end_of_scalar(ReplyMatcher& matcher, const State& state, const TokenTrie& tokens,
                         std::string_view wanted, TokenMask& mask) {
  const std::optional<std::string_view> rest = rest_of_scalar(matcher, state, wanted);
  if (!rest) return;
  using Walker = std::pair<State, size_t>;  // with the number of bytes so far
  const auto agrees = [&](Walker& walker, char byte) {
    const size_t at = walker.second++;
    const bool same = at < rest->size() ? byte == (*rest)[at]
                                        : at > rest->size() || is_delimiter(byte) || is_space(byte);
    return same && matcher.step(walker.first, byte);
  };
  std::vector<Walker> walkers(tokens.depth() + 1, {state, 0});
  tokens.walk(walkers.data(), agrees, mask);
}

}  // namespace qnn_llama::schema

#include "history/truncation.h"

#include <optional>
#include <utility>

namespace qnn_llama {
namespace {

// Old turns are dropped until the reply has this share of the context, or all that it asks for.
constexpr int kReplyShare = 4;

// A place from which the history can be kept. Within a turn, the question that opened the turn
// is kept too.
struct Cut {
  size_t first;
  size_t question_first = 0, question_end = 0;
  bool starts_turn = true;
};

// Each message that starts a turn, or a further step within one, as after a result.
std::vector<Cut> possible_cuts(const Messages& messages) {
  // Whether a result follows before the next assistant message, so that its call lies before.
  std::vector<bool> result_follows(messages.size() + 1);
  for (size_t i = messages.size(); i-- > 0;) {
    result_follows[i] = has_role(messages[i], "tool") ||
                        (result_follows[i + 1] && !has_role(messages[i], "assistant"));
  }
  const size_t start = count_leading_system(messages);
  std::vector<Cut> cuts = {{start}};
  size_t question_first = start, question_end = start;
  for (size_t i = start; i < messages.size(); ++i) {
    if (has_role(messages[i], "user") && !result_follows[i]) {
      question_first = i;  // with any system messages right before it
      while (question_first > start && has_role(messages[question_first - 1], "system")) {
        --question_first;
      }
      question_end = i + 1;
      if (question_first > start) cuts.push_back({question_first});
    } else if (has_role(messages[i], "assistant") && i > question_end) {
      cuts.push_back({i, question_first, question_end, /*starts_turn=*/false});
    }
  }
  return cuts;
}

void append(const Messages& messages, size_t first, size_t end, History& to) {
  to.messages.insert(to.messages.end(), messages.begin() + first, messages.begin() + end);
}

History kept(const History& history, const Cut& cut) {
  History result{{}, history.tools};
  append(history.messages, 0, count_leading_system(history.messages), result);
  append(history.messages, cut.question_first, cut.question_end, result);
  append(history.messages, cut.first, history.messages.size(), result);
  return result;
}

// Unset if the history exceeds the limits of the template.
template <typename Write>
auto unless_too_long(const Write& write, History history)
    -> std::optional<decltype(write(history))> {
  try {
    return write(std::move(history));
  } catch (const Error& error) {
    if (error.code() != Code::kTooLong) throw;
    return std::nullopt;
  }
}

// The cuts to choose from, oldest first. They lie about `spacing` tokens apart, and each depends
// only on the messages before it, so they stay where they are as the history grows.
std::vector<Cut> spaced_cuts(const Messages& messages, size_t spacing,
                             const Truncation& truncation) {
  const Json stand_in = text_message("user", "");
  const size_t empty = truncation.count({Messages(1, stand_in), {}});
  // A template may write a turn differently once another follows, as without its reasoning.
  const auto tokens_between = [&](const Cut& from, const Cut& to) {
    History part;
    if (!from.starts_turn) part.messages.push_back(stand_in);
    append(messages, from.first, to.first, part);
    if (to.starts_turn) part.messages.push_back(stand_in);
    const size_t count =
        unless_too_long(truncation.count, std::move(part)).value_or(empty + spacing);
    return std::max(count, empty + 1) - empty;
  };

  const std::vector<Cut> cuts = possible_cuts(messages);
  std::vector<bool> chosen(cuts.size());
  size_t in_turns = 0, in_steps = 0;  // tokens since the latest chosen cut
  size_t uncounted = 0;               // the cut up to which `in_turns` has counted
  for (size_t i = 1; i < cuts.size(); ++i) {
    if (cuts[i].starts_turn) {
      in_turns += tokens_between(cuts[uncounted], cuts[i]);
      chosen[i] = in_turns >= spacing;
    } else {
      in_steps += tokens_between(cuts[i - 1], cuts[i]);
      chosen[i] = in_steps >= spacing;  // only a long turn is cut within
    }
    if (chosen[i]) in_turns = 0;
    if (chosen[i] || cuts[i].starts_turn) {
      uncounted = i;
      in_steps = 0;
    }
  }

  // The two newest turns, and the newest step, stay if they fit at all.
  chosen.front() = chosen.back() = true;
  for (size_t i = cuts.size() - 1, turns = 0; i > 0 && turns < 2; --i) {
    if (!cuts[i].starts_turn) continue;
    chosen[i] = true;
    ++turns;
  }
  std::vector<Cut> result;
  for (size_t i = 0; i < cuts.size(); ++i) {
    if (chosen[i]) result.push_back(cuts[i]);
  }
  return result;
}

// Half of the room that the turns have. All short limits on the reply count as the same, so that a
// client may vary its limit without moving the cuts.
size_t spacing_of_cuts(const History& history, const Truncation& truncation, int reply) {
  const int share = truncation.context / kReplyShare;
  const size_t room = truncation.context - (reply <= share / 2 ? share / 2 : share);
  History fixed = kept(history, {history.messages.size()});
  fixed.messages.push_back(text_message("user", ""));
  return (room - std::min(room, truncation.count(std::move(fixed)))) / 2;
}

}  // namespace

TruncatedPrompt truncated_prompt(const History& history, const Truncation& truncation) {
  const int share = truncation.context / kReplyShare;
  const int reply = truncation.max_tokens < 0 ? share : std::min(truncation.max_tokens, share);
  const size_t context = truncation.context, room = context - reply;
  auto ids = unless_too_long(truncation.encode, history);
  if (ids && ids->size() <= room) return {std::move(*ids)};

  const std::vector<Cut> cuts =
      spaced_cuts(history.messages, spacing_of_cuts(history, truncation, reply), truncation);
  // From the newest backwards, so that only what nearly fits is written.
  History part = kept(history, cuts.back());
  TruncatedPrompt prompt{truncation.encode(part), history.messages.size() - part.messages.size()};
  // Where the system prompt and tools leave little, the newest turn shares that with the reply.
  size_t limit = std::max(room, std::min(context, (prompt.ids.size() + context) / 2));
  for (size_t i = cuts.size() - 1; i > 0; --i) {
    if (cuts[i].starts_turn) limit = room;
    part = kept(history, cuts[i - 1]);
    ids = unless_too_long(truncation.encode, part);
    if (!ids || ids->size() > limit) break;
    prompt = {std::move(*ids), history.messages.size() - part.messages.size()};
  }
  return prompt;
}

}  // namespace qnn_llama

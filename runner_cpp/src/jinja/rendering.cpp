#include "jinja/rendering.h"

#include <algorithm>

#include "base/error.h"

namespace qnn_llama::jinja {
namespace {

thread_local Rendering* current = nullptr;

}  // namespace

Rendering::Rendering(const std::vector<uint32_t>& printable, const std::vector<std::string>& marks,
                     size_t steps)
    : printable_(printable), marks_(marks), characters_left_(steps * kCharactersPerStep) {
  current = this;
}

Rendering::~Rendering() { current = nullptr; }

void Rendering::count_characters(size_t count) {
  size_t& left = current->characters_left_;
  if (count > left) {
    throw Error(
        Code::kTooLong,
        cat("the prompt is too long: the chat template takes more than ", kMaxSteps, " steps"),
        "shorten the conversation");
  }
  left -= count;
}

bool Rendering::is_printable(uint32_t code) {
  const std::vector<uint32_t>& changes = current->printable_;
  return (std::upper_bound(changes.begin(), changes.end(), code) - changes.begin()) % 2 == 1;
}

bool Rendering::holds_mark(std::string_view text) {
  return std::any_of(current->marks_.begin(), current->marks_.end(),
                     [&](const std::string& mark) { return text.find(mark) != text.npos; });
}

void fail(const std::string& why) {
  throw Error(Code::kInvalidArgument, "the chat template fails on this conversation: " + why,
              "give it the roles, order and fields that the model was trained with");
}

void fail_unsupported(const std::string& what) {
  throw Error(Code::kInvalidArgument, "the chat template uses " + what + ", which the runner lacks",
              "export the model with a template that does without it");
}

}  // namespace qnn_llama::jinja

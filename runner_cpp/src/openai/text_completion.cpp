#include "openai/text_completion.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "openai/spelling.h"

namespace qnn_llama {
namespace {

constexpr char kObject[] = "text_completion";

}  // namespace

TextCompletion::TextCompletion(const Model& model, const TextRequest& request,
                               ChunkCallback on_chunk)
    : tokenizer_(*model.tokenizer),
      request_(request),
      on_chunk_(std::move(on_chunk)),
      envelope_("cmpl-", request.model.value_or(model.manifest.name)),
      unfinished_(tokenizer_) {}

void TextCompletion::start(const TextRequest::Prompt& prompt, const ScoredToken* scores,
                           size_t count) {
  const std::string text = prompt.text ? *prompt.text : decode_spelt(prompt.ids, tokenizer_);
  TextDecoder decoder(tokenizer_);
  offset_ = 0;
  unfinished_.reset();
  for (size_t i = 0; i < count; ++i) {
    const int32_t id = scores[i].id;
    const size_t offset =
        prompt.text ? prompt.offsets.at(i) : place(id, push_spelt(id, tokenizer_, decoder));
    delta_.tokens.push_back({i == 0 ? ScoredToken(id) : scores[i], offset});
  }
  offset_ = utf8::length(text);
  unfinished_.reset();
  if (request_.echo) add_text(text);
}

void TextCompletion::add_token(const DrawnToken& token) {
  if (!request_.top_logprobs) return;
  delta_.tokens.push_back({ScoredToken(token), place(token.id, token.text)});
}

// Returns the offset of a token that completes these characters. If it breaks off a character, the
// first of them is the U+FFFD that stands for the bytes before it.
size_t TextCompletion::place(int32_t id, std::string_view completed) {
  const std::string_view bytes = tokenizer_.bytes(id);
  const bool starts_anew = !completed.empty() && !bytes.empty() && !utf8::is_continuation(bytes[0]);
  const size_t offset = offset_ + (starts_anew && !unfinished_.flush().empty());
  unfinished_.push(id);
  offset_ += utf8::length(completed);
  return offset;
}

void TextCompletion::add_text(std::string_view text) {
  delta_.text += text;
  send_delta({});
}

void TextCompletion::end(const qnn_llama_reply& reply, size_t unasked) {
  const char* reason = finish_reason(reply.stop_reason);
  send_delta(reason);
  totals_.add(reply, /*new_prompt=*/choices_.size() % request_.choices == 0, unasked);
  choices_.push_back(choice(std::exchange(whole_, {}), reason));
  details_ = details_of(reply, request_);
}

std::string TextCompletion::finish() {
  Json result = envelope_(kObject, {});
  result.set("usage", totals_.usage());
  result.set("timings", totals_.timings());
  if (request_.stream_usage) send(result);
  result.set("choices", Json::array(std::move(choices_)));
  result.set("runner", std::move(details_));
  return result.text();
}

// Tokens are keys of top_logprobs, so those that are not whole characters must still differ.
std::string TextCompletion::spelling(int32_t id) const {
  const std::string_view bytes = tokenizer_.bytes(id);
  if (utf8::repaired(bytes) == bytes) return std::string(bytes);
  std::string text = "bytes:";
  for (const uint8_t byte : bytes) {
    text += cat("\\x", std::hex, std::setfill('0'), std::setw(2), +byte);
  }
  return text;
}

Json TextCompletion::logprobs(const std::vector<Placed>& tokens) const {
  std::vector<Json> names, values, tops, offsets;
  for (const auto& [token, offset] : tokens) {
    Json top;
    if (token.logprob) {
      top = Json::object({});
      std::vector<TokenLogprob> shown = token.top;
      shown.push_back({token.id, *token.logprob});
      for (const TokenLogprob& other : shown) {
        const std::string name = spelling(other.id);
        if (!top.find(name)) top.set(name, other.logprob);
      }
    }
    names.push_back(spelling(token.id));
    values.push_back(token.logprob ? Json(*token.logprob) : Json());
    tops.push_back(std::move(top));
    offsets.push_back(offset);
  }
  return Json::object({{"tokens", Json::array(std::move(names))},
                       {"token_logprobs", Json::array(std::move(values))},
                       {"top_logprobs", Json::array(std::move(tops))},
                       {"text_offset", Json::array(std::move(offsets))}});
}

Json TextCompletion::choice(const Parts& parts, Json finish_reason) const {
  return Json::object({{"index", choices_.size()},
                       {"text", parts.text},
                       {"logprobs", request_.top_logprobs ? logprobs(parts.tokens) : Json()},
                       {"finish_reason", std::move(finish_reason)}});
}

// The whole grows only here, by what is sent, so the chunks add up to it.
void TextCompletion::send_delta(Json finish_reason) {
  const Parts delta = std::exchange(delta_, {});
  whole_.text += delta.text;
  whole_.tokens.insert(whole_.tokens.end(), delta.tokens.begin(), delta.tokens.end());
  if (on_chunk_) send(envelope_(kObject, {choice(delta, std::move(finish_reason))}));
}

void TextCompletion::send(const Json& chunk) {
  if (on_chunk_ && !refused_) refused_ = !on_chunk_(chunk.text());
}

}  // namespace qnn_llama

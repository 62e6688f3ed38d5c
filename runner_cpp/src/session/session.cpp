#include "session/session.h"

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/os.h"
#include "openai/messages.h"
#include "session/saved.h"

namespace qnn_llama {
namespace {

// Old turns are dropped until the reply has this share of the context, or all that it asks for.
constexpr int kReplyShare = 4;

void start_with(int32_t first, std::vector<int32_t>& ids) {
  if (ids.empty() || ids[0] != first) ids.insert(ids.begin(), first);
}

}  // namespace

// Puts the cache back as it was, with its owner.
class Session::CacheKeeper {
 public:
  explicit CacheKeeper(Session& session)
      : session_(session), request_(session.cached_request_), ids_(session.engine().ids()) {
    session.engine().cache().pack([&](std::string_view bytes) { packed_ += bytes; });
  }
  ~CacheKeeper() {
    session_.engine().restore(ids_, packed_.data());
    if (request_) session_.forget_learnt();
    session_.cached_request_ = std::move(request_);
  }

 private:
  Session& session_;
  std::optional<CachedRequest> request_;
  const std::vector<int32_t> ids_;
  std::string packed_;
};

Session::Session(std::unique_ptr<const Model> model, std::shared_ptr<Program> program,
                 const qnn_llama_options& options)
    : model_(std::move(model)),
      program_(std::move(program)),
      no_think_(options.no_think),
      constraint_(*model_->tokenizer, model_->manifest.vocab_size, model_->manifest.stop_ids) {
  conversation_.chat = model_->chat && !options.raw;
  if (const char* system = options.system_prompt) {
    if (chat() && model_->chat->accepts_system_prompt()) {
      conversation_.system_prompt = own_system_prompt_ = system;
    } else if (*system) {
      throw Error(Code::kInvalidArgument,
                  chat()         ? "this model's chat format takes no system prompt"
                  : model_->chat ? "raw text takes no system prompt"
                                 : "this is a base model, which takes no system prompt",
                  "put that text at the start of the prompt");
    }
  }
  if (program_) generator_.emplace(model_->manifest, *model_->tokenizer, *program_, options);
  if (generator_) notes_ = generator_->engine().notes();
  if (no_think_ && !(chat() && model_->chat->has_thinking_switch())) {
    notes_ += cat("--no-think (think=False) does nothing, since ",
                  chat()         ? "this model's chat template has no switch for thinking"
                  : model_->chat ? "raw text has no chat format"
                                 : "a base model has no chat format",
                  "\n");
  }
  notes_with_prefix_ =
      cat(notes_, "this file puts the token ", model_->tokenizer->bytes(model_->manifest.prefix_id),
          " before raw text. Unless the model's tokenizer does so too, replies differ from the "
          "float model's: export it again, without --no-raw-text\n");
  reset();
}

int Session::context() const {
  return generator_ ? generator_->context() : Planner(model_->manifest, 0).context();
}

void Session::reset() {
  conversation_.turns.clear();
  conversation_.ids.clear();
  conversation_.date = now();
  restored_ids_.clear();
  hand_cache_to(std::nullopt);
  forget_learnt();
  cancellation_.withdraw();
}

qnn_llama_request Session::default_request() const {
  qnn_llama_request request{};
  request.max_tokens = -1;
  request.sampling = model_->manifest.sampling;
  request.sampling.seed = std::random_device()();
  return request;
}

qnn_llama_reply Session::generate(const qnn_llama_request& request) {
  const Cancellation::Turn turn(cancellation_);
  std::optional<CacheKeeper> keeper;
  if (request.no_turn && generator_) keeper.emplace(*this);
  return run_turn(request, turn.cancelled);
}

qnn_llama_reply Session::run_turn(qnn_llama_request request, const std::atomic<bool>& cancelled) {
  const bool adds_turn = !request.no_turn && !(generator_ && cancelled);
  if (request.text && request.ids) {
    throw Error(Code::kInvalidArgument, "the request has both text and ids", "give one of them");
  }
  std::optional<std::string_view> text;
  if (request.text) text.emplace(request.text, request.text_size);
  if (!request.text && !request.ids) request.max_tokens = 0;

  if (request.ids || !chat()) {
    prompt_ = request.ids
                  ? raw_sequence({request.ids, request.ids + request.id_count}, /*from_text=*/false)
                  : raw_prompt(text.value_or(""));
    claim_cache(std::nullopt);
    const qnn_llama_reply reply = answer(request, continues_text(), cancelled);
    // The token that stands in for an empty prompt stays only if a reply follows it.
    const bool given = request.ids || !text.value_or("").empty();
    if (adds_turn && (given || reply.output_count > 0)) keep_sequence(reply);
    return reply;
  }

  const size_t dropped = fit_chat(text, request.max_tokens);
  claim_cache(std::nullopt);
  qnn_llama_reply reply = answer(request, /*continuation=*/false, cancelled);
  if (!adds_turn) return reply;
  conversation_.ids.clear();  // the chat goes on without any sequence of ids
  reply.dropped_turns = static_cast<int32_t>(dropped);
  std::vector<Turn>& turns = conversation_.turns;
  turns.erase(turns.begin(), turns.begin() + dropped);
  if (text) turns.push_back({std::string(*text), {reply.text, reply.text_size}});
  return reply;
}

qnn_llama_reply Session::answer(const qnn_llama_request& request, bool continuation,
                                const std::atomic<bool>& cancelled, const Extras& extras) {
  if (generator_) return generator_->generate(prompt_, request, continuation, cancelled, extras);
  qnn_llama_reply reply{};
  reply.text = "";
  reply.prompt_ids = prompt_.data();
  reply.prompt_count = prompt_.size();
  reply.stop_reason = QNN_LLAMA_STOP_MAX_TOKENS;
  return reply;
}

void Session::keep_sequence(const qnn_llama_reply& reply) {
  std::vector<int32_t>& ids = conversation_.ids = prompt_;
  ids.insert(ids.end(), reply.output_ids, reply.output_ids + reply.output_count);
}

// Without an opening step only the prefix can come first. It also stands in for an empty prompt.
std::vector<int32_t> Session::with_prefix(std::vector<int32_t> ids) const {
  if (ids.empty() || !model_->manifest.opening) start_with(model_->manifest.prefix_id, ids);
  return ids;
}

// A whole sequence that no chat format made. Text gets the BOS that its tokenizer would add.
std::vector<int32_t> Session::raw_sequence(std::vector<int32_t> ids, bool from_text) {
  const Manifest& manifest = model_->manifest;
  if (manifest.opening) {
    if (from_text && manifest.bos_id) start_with(*manifest.bos_id, ids);
  } else if (!ids.empty() && ids[0] != manifest.prefix_id &&
             manifest.bos_id != manifest.prefix_id) {
    prefixed_raw_text_ = true;
  }
  return with_prefix(std::move(ids));
}

std::vector<int32_t> Session::raw_prompt(std::string_view text) {
  std::vector<int32_t> ids = model_->tokenizer->encode(text, ControlTokens::kRecognised);
  const std::vector<int32_t>& before = conversation_.ids;
  ids.insert(ids.begin(), before.begin(), before.end());
  return raw_sequence(std::move(ids), /*from_text=*/before.empty());
}

// Whether a reply to the raw prompt_ goes on from some text, and so keeps its leading space.
bool Session::continues_text() const {
  const Manifest& manifest = model_->manifest;
  return prompt_.size() > 1 || (prompt_[0] != manifest.prefix_id && prompt_[0] != manifest.bos_id);
}

std::vector<int32_t> Session::encode_chat(const Json& messages, const Json& tools,
                                          ChatOptions options) const {
  if (no_think_ && !options.thinking) options.thinking = false;
  return with_prefix(model_->chat->encode(*model_->tokenizer, messages, tools, options));
}

std::vector<int32_t> Session::chat_prompt(size_t first_turn,
                                          std::optional<std::string_view> text) const {
  Json messages = Json::array({});
  if (conversation_.system_prompt) {
    messages.push_back(text_message("system", *conversation_.system_prompt));
  }
  for (size_t i = first_turn; i < conversation_.turns.size(); ++i) {
    messages.push_back(text_message("user", conversation_.turns[i].user));
    messages.push_back(text_message("assistant", conversation_.turns[i].assistant));
  }
  // With no text, an empty message stands in: all before it is what the next turn will reuse.
  messages.push_back(text_message("user", text.value_or("")));
  ChatOptions options;
  options.generation_prompt = text.has_value();
  options.date = conversation_.date;
  return encode_chat(messages, /*tools=*/{}, options);
}

// Makes the prompt, and returns how many of the oldest turns it leaves out. Dropping any turn means
// reading all later ones again, so the history then shrinks to half of its room, which lasts for
// several turns. The newest turn stays if it fits at all.
size_t Session::fit_chat(std::optional<std::string_view> text, int max_tokens) {
  const int share = context() / kReplyShare;
  const size_t room = context() - (max_tokens < 0 ? share : std::min(max_tokens, share));
  const size_t turns = conversation_.turns.size();
  prompt_ = chat_prompt(0, text);
  if (!generator_ || prompt_.size() <= room) return 0;
  const size_t halfway = std::min(room, (room + chat_prompt(turns, text).size()) / 2);
  size_t dropped = 0;
  while (dropped < turns && prompt_.size() > (dropped + 1 == turns ? room : halfway)) {
    prompt_ = chat_prompt(++dropped, text);
  }
  return dropped;
}

Engine& Session::engine() {
  if (generator_) return generator_->engine();
  throw Error(Code::kInvalidArgument, "a session that only tokenizes has no cache",
              "save and restore in a session that runs the model");
}

// The cache outlives what it was made for: a chat that was reset, a turn that failed, a system
// prompt that was replaced. This keeps only what the next turn could use. After a request, the
// cache holds that request and nothing else.
void Session::trim_cache() {
  if (cached_request_) {
    if (chat()) conversation_.ids.clear();
    return;
  }
  const std::vector<int32_t>& cached = engine().ids();
  const int of_chat = chat() ? common_start(cached, chat_prompt(0, "")) : 0;
  engine().truncate(std::max(of_chat, common_start(cached, conversation_.ids)));
}

void Session::save(const std::string& path) {
  trim_cache();
  write_saved(path, model_->container.identity, conversation_, cached_request_, engine());
}

void Session::restore(const std::string& path) {
  const MappedFile file(path);
  Saved saved = parse_saved(file.bytes(), path, model_->container.identity, model_->manifest,
                            engine().capacity());
  if (saved.conversation.chat != chat()) {
    throw Error(Code::kIncompatible,
                cat(path, chat() ? " holds raw text, not a chat" : " holds a chat, not raw text"),
                chat() ? "restore it in raw mode (--raw)" : "restore it without raw mode (--raw)");
  }
  engine().restore(saved.cached_ids, saved.cache.data());
  forget_learnt();
  conversation_ = std::move(saved.conversation);
  cached_request_ = std::move(saved.request);
  restored_ids_ = shared_ids_in_cache();
  restored_date_ = cached_request_ ? cached_request_->date : conversation_.date;
  if (own_system_prompt_) conversation_.system_prompt = own_system_prompt_;
  cancellation_.withdraw();
}

}  // namespace qnn_llama

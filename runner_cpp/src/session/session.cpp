#include "session/session.h"

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/os.h"
#include "session/saved.h"

namespace qnn_llama {
namespace {

void start_with(int32_t first, std::vector<int32_t>& ids) {
  if (ids.empty() || ids[0] != first) ids.insert(ids.begin(), first);
}

}  // namespace

Session::Session(std::unique_ptr<const Model> model, std::shared_ptr<Program> program,
                 const qnn_llama_options& options)
    : model_(std::move(model)),
      program_(std::move(program)),
      no_think_(options.no_think),
      truncates_(options.auto_truncation),
      constraint_(*model_->tokenizer, model_->manifest.vocab_size, model_->manifest.stop_ids) {
  conversation_.chat = model_->chat && !options.raw;
  if (const char* system = options.system_prompt) {
    if (chat()) {
      conversation_.system_prompt = own_system_prompt_ = system;
    } else if (*system) {
      throw Error(Code::kInvalidArgument,
                  model_->chat ? "raw text takes no system prompt"
                               : "this is a base model, which takes no system prompt",
                  "put that text at the start of the prompt");
    }
  }
  if (options.adapter) {
    own_variant_ = &model_->manifest.variant(options.adapter, "the adapter");
    conversation_.adapter = own_variant_->adapter;
  }
  if (program_ && model_->manifest.readout) {
    notes_ = reader_.emplace(*model_, *program_, options).notes();
  } else if (program_) {
    generator_.emplace(model_->manifest, *model_->tokenizer, *program_, options);
    cache_.emplace(engine(), model_->manifest, context(), options.cache_mb,
                   [this] { forget_learnt(); });
    notes_ = engine().notes();
  }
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
  if (reader_) return reader_->context();
  return generator_ ? generator_->context() : Planner(model_->manifest, 0).context();
}

void Session::reset() {
  conversation_.turns.clear();
  conversation_.ids.clear();
  conversation_.date = now();
  restored_ids_.clear();
  if (cache_) cache_->reset(shared_ids_of_turns());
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
  require_task("completions");
  std::optional<PromptCache::Backup> backup;
  if (request.no_turn && cache_) backup.emplace(*cache_);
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
    claim_cache(std::nullopt, variant_of_turns());
    const qnn_llama_reply reply = answer(request, continues_text(), cancelled);
    // The token that stands in for an empty prompt stays only if a reply follows it.
    const bool given = request.ids || !text.value_or("").empty();
    if (adds_turn && (given || reply.output_count > 0)) keep_sequence(reply);
    return reply;
  }

  const size_t dropped = write_turn_prompt(text, request.max_tokens);
  claim_cache(std::nullopt, variant_of_turns());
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
  return empty_reply();
}

qnn_llama_reply Session::empty_reply() const {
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

// Clients send any name to a file that has one model. With adapters, a misspelt one must not get
// the base model's answer, so it is refused unless the session has been told what else to use.
const Variant& Session::choose_variant(RequestSettings& request) const {
  const Manifest& manifest = model_->manifest;
  if (!request.model && own_variant_ && !own_variant_->adapter.empty()) {
    request.model = own_variant_->adapter;  // which the reply repeats
  }
  if (!request.model || manifest.variants.size() == 1) return manifest.base();
  if (own_variant_ && !manifest.find_variant(*request.model)) return *own_variant_;
  return manifest.variant(*request.model, "'model'");
}

const Variant& Session::variant_of_turns() const {
  const std::string& adapter = conversation_.adapter;
  return adapter.empty() ? model_->manifest.base() : *model_->manifest.find_variant(adapter);
}

// Without a request, the owner is the session's turns.
CacheOwner Session::owner_of(std::optional<CachedRequest> request, const Variant& variant) const {
  std::vector<int32_t> shared = request ? request->shared_ids : shared_ids_of_turns();
  return {std::move(request), std::move(shared), &variant};
}

// Readies the cache for prompt_. A prompt that is too long is refused, and displaces nothing.
void Session::claim_cache(std::optional<CachedRequest> request, const Variant& variant) {
  if (!cache_ || prompt_.size() > size_t(context())) return;
  cache_->claim(owner_of(std::move(request), variant), prompt_);
}

// Both would show in the timing of a later reply, and the guesses also in its number of steps.
void Session::forget_learnt() {
  scores_.clear();
  generator_->forget();
}

void Session::release_memory() {
  if (cache_) cache_->release();
}

Engine& Session::engine() {
  if (generator_) return generator_->engine();
  require_task("completions");
  throw Error(Code::kInvalidArgument, "a session that only tokenizes has no cache",
              "save and restore in a session that runs the model");
}

// The cache outlives what it was made for: a chat that was reset, a turn that failed, a system
// prompt that was replaced. This keeps only what the next turn could use. After a request, the
// cache holds that request and nothing else.
void Session::trim_cache() {
  const std::vector<int32_t>& cached = engine().ids();
  if (cache_->request()) {
    if (chat()) conversation_.ids.clear();
    return;
  }
  const int of_chat = chat() ? common_start(cached, start_of_next_turn()) : 0;
  engine().truncate(std::max(of_chat, common_start(cached, conversation_.ids)));
}

void Session::save(const std::string& path) {
  trim_cache();
  write_saved(path, model_->container.identity, conversation_, cache_->request(), engine());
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
  conversation_ = std::move(saved.conversation);
  restored_date_ = saved.request ? saved.request->date : conversation_.date;
  CacheOwner owner = owner_of(std::move(saved.request), *saved.variant);
  restored_ids_ = owner.shared_ids;
  cache_->restore(std::move(owner), saved.cached_ids, saved.cache.data(), saved.snapshots);
  if (own_system_prompt_) conversation_.system_prompt = own_system_prompt_;
  if (own_variant_) conversation_.adapter = own_variant_->adapter;
  cancellation_.withdraw();
}

}  // namespace qnn_llama

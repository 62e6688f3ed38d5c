// One conversation with one model: what the C API's handle stands for.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/program.h"
#include "file/model.h"
#include "generate/generator.h"
#include "history/truncation.h"
#include "masks/constraint.h"
#include "openai/completion.h"
#include "openai/request.h"
#include "openai/text_completion.h"
#include "qnn_llama.h"
#include "readout/reader.h"
#include "session/cancellation.h"
#include "session/conversation.h"
#include "session/prompt_cache.h"

namespace qnn_llama {

class Session {
 public:
  // Without a `program` the session only tokenizes.
  Session(std::unique_ptr<const Model> model, std::shared_ptr<Program> program,
          const qnn_llama_options& options);

  const Model& model() const { return *model_; }
  bool chat() const { return conversation_.chat; }
  int context() const;
  bool runs_graphs() const { return program_ != nullptr; }
  const char* notes() const { return (prefixed_raw_text_ ? notes_with_prefix_ : notes_).c_str(); }

  // With the model's own sampling, a random seed and no token limit.
  qnn_llama_request default_request() const;
  qnn_llama_reply generate(const qnn_llama_request& request);
  // Answers any kind of request. It shares only the cache with the turns of generate().
  std::string complete(std::string_view text, const ChunkCallback& on_chunk);
  void cancel() { cancellation_.request(); }
  void reset();
  void save(const std::string& path);
  void restore(const std::string& path);
  // Frees the memory that the session can do without.
  void release_memory();

 private:
  std::vector<int32_t> with_prefix(std::vector<int32_t> ids) const;
  std::vector<int32_t> raw_sequence(std::vector<int32_t> ids, bool from_text);
  std::vector<int32_t> raw_prompt(std::string_view text);
  bool continues_text() const;
  qnn_llama_reply run_turn(qnn_llama_request request, const std::atomic<bool>& cancelled);
  qnn_llama_reply answer(const qnn_llama_request& request, bool continuation,
                         const std::atomic<bool>& cancelled, const Extras& extras = {});
  qnn_llama_reply empty_reply() const;
  std::string complete_chat(const Json& json, const ChunkCallback& on_chunk,
                            const std::atomic<bool>& cancelled);
  void require_task(const std::string& endpoint) const;
  std::string count_tokens(Json json);
  std::string complete_text(const Json& json, const ChunkCallback& on_chunk,
                            const std::atomic<bool>& cancelled);
  size_t reuse_scores(int top_logprobs);
  void keep_sequence(const qnn_llama_reply& reply);
  const Variant& choose_variant(RequestSettings& request) const;
  const Variant& variant_of_turns() const;
  CacheOwner owner_of(std::optional<CachedRequest> request, const Variant& variant) const;
  void claim_cache(std::optional<CachedRequest> request, const Variant& variant);
  void forget_learnt();
  void trim_cache();
  Engine& engine();
  std::tm now() const { return model_->chat ? model_->chat->now() : today(); }

  // These are in chat_prompts.cpp.
  std::vector<int32_t> encode_chat(History history, ChatOptions options) const;
  size_t fit_chat(const History& history, const ChatOptions& options, int max_tokens);
  std::vector<int32_t> shared_ids(const History& history, const ChatOptions& options) const;
  std::vector<int32_t> shared_ids_of_turns() const;
  std::vector<int32_t> start_of_next_turn() const;
  size_t write_turn_prompt(std::optional<std::string_view> text, int max_tokens);
  CachedRequest write_request_prompt(ChatRequest& request);

  const std::unique_ptr<const Model> model_;
  const std::shared_ptr<Program> program_;
  const bool no_think_;
  const bool truncates_;  // for requests that do not say
  std::optional<Generator> generator_;
  std::optional<PromptCache> cache_;  // set if generator_ is
  std::optional<Reader> reader_;      // in their place, for an embedder or a reranker
  Constraint constraint_;
  Conversation conversation_;
  std::optional<std::string> own_system_prompt_;  // outranks that of a restored conversation
  const Variant* own_variant_ = nullptr;          // and so does this
  // A restored system prompt and tools, and the date with which they were written.
  std::vector<int32_t> restored_ids_;
  std::tm restored_date_{};
  std::vector<int32_t> prompt_;
  std::vector<ScoredToken> scores_;  // of the latest prompt that was scored, from its first token
  int scores_top_ = 0;               // the alternatives that each of them has
  // A caller may keep a pointer to either, so neither changes once the session is open.
  std::string notes_, notes_with_prefix_;
  std::atomic<bool> prefixed_raw_text_ = false;
  Cancellation cancellation_;
};

}  // namespace qnn_llama

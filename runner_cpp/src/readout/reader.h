// Answers the requests of an embedder or a reranker. docs/embeddings.md describes them.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "file/model.h"
#include "openai/fields.h"
#include "qnn_llama.h"
#include "readout/pooler.h"

namespace qnn_llama {

class Reader {
 public:
  Reader(const Model& model, Program& program, const qnn_llama_options& options);

  // The tokens that a text may have, with all that the model puts around it.
  int context() const { return context_; }
  const std::string& notes() const { return pooler_.notes(); }

  // Both give the reply's JSON.
  std::string embed(const Json& request, const std::atomic<bool>& cancelled);
  std::string rerank(const Json& request, const std::atomic<bool>& cancelled);

 private:
  bool truncates(const Fields& request) const;
  const Readout::Prompt& prompt_of(const Fields& request) const;
  Sequence framed(Sequence ids, size_t kept, const std::string& place) const;
  std::vector<float> project(const State& state) const;
  std::string reply(const Fields& request, const char* key, const std::string& items,
                    const std::vector<Sequence>& texts, int steps,
                    const IgnoredKeys& ignored) const;

  const Manifest& manifest_;
  const Readout& readout_;
  const Tokenizer& tokenizer_;
  const std::vector<const Step*> steps_;
  const int context_;
  const bool truncates_;  // for requests that do not say
  Pooler pooler_;
};

}  // namespace qnn_llama

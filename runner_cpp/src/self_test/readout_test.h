// The self-test of an embedder or a reranker: each step pools the same few texts.
#pragma once

#include "self_test/self_test.h"

namespace qnn_llama {

void test_readout(const Model& model, const std::function<std::shared_ptr<Program>()>& open,
                  const ResultCallback& on_result);

}  // namespace qnn_llama

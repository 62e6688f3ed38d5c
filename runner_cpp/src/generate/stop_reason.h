// Why a reply ended, in words.
#pragma once

#include <cstddef>
#include <iterator>

#include "qnn_llama.h"

namespace qnn_llama {

inline const char* stop_reason_name(qnn_llama_stop_reason reason) {
  static constexpr const char* kNames[] = {"stop_id", "stop_string", "max_tokens", "context_full",
                                           "cancelled"};
  return size_t(reason) < std::size(kNames) ? kNames[reason] : "unknown";
}

}  // namespace qnn_llama

// Reads and writes the C API's structs, which a caller may have compiled at another size.
//
// To add a field, put it at the end, let zero mean its default, and leave no padding before or
// after it: a caller need not zero padding, and would seem to have set a later field.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "qnn_llama.h"

namespace qnn_llama {

// Each struct's size in the first release. These never change.
template <typename Struct>
inline constexpr size_t kFirstSize = 0;
template <>
inline constexpr size_t kFirstSize<qnn_llama_options> = 48;
template <>
inline constexpr size_t kFirstSize<qnn_llama_request> = 112;
template <>
inline constexpr size_t kFirstSize<qnn_llama_reply> = 88;
template <>
inline constexpr size_t kFirstSize<qnn_llama_info> = 16;

static_assert(offsetof(qnn_llama_options, verbose) + 4 == kFirstSize<qnn_llama_options>);
static_assert(offsetof(qnn_llama_request, user) + 8 == kFirstSize<qnn_llama_request>);
static_assert(offsetof(qnn_llama_reply, decode_ms) + 8 == kFirstSize<qnn_llama_reply>);
static_assert(offsetof(qnn_llama_info, emulated) + 4 == kFirstSize<qnn_llama_info>);

template <typename Struct>
void check_size(size_t size) {
  if (size >= kFirstSize<Struct>) return;
  throw Error(Code::kInvalidArgument,
              cat("a struct of ", size, " bytes is smaller than in any release of qnn_llama.h"),
              "pass the struct's sizeof");
}

template <typename Struct>
Struct read_struct(const Struct* given, size_t size) {
  check_size<Struct>(size);
  const auto* bytes = reinterpret_cast<const char*>(given);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    throw Error(Code::kIncompatible, "the program uses a setting that is newer than this library",
                "update libqnn_llama.so to the release of the program's qnn_llama.h");
  }
  Struct result{};
  std::memcpy(&result, given, known);
  return result;
}

template <typename Struct>
void write_struct(const Struct& value, Struct* out, size_t size) {
  check_size<Struct>(size);
  std::memset(out, 0, size);
  std::memcpy(out, &value, std::min(size, sizeof value));
}

}  // namespace qnn_llama

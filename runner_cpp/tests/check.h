// The little that the unit tests need, so that they cross-compile with no library.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "base/error.h"

namespace qnn_llama::test {

bool add(const char* name, void (*body)());

// A path in a folder that goes when the tests end.
std::string temporary(const std::string& name);
std::string read_file(const std::string& path);
std::string write_file(const std::string& name, const std::string& bytes);  // returns the path

// Of operator new, since the start.
extern size_t allocations, live_bytes;
// Operator new throws for this size, unless it is 0.
extern size_t failing_size;

// Whether `action` throws an Error with this code, whose message holds `words`.
template <typename Action>
bool fails(Code code, const std::string& words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code && std::string(error.what()).find(words) != words.npos) return true;
    throw;
  }
  return false;
}

}  // namespace qnn_llama::test

#define TEST(name)                                                    \
  static void name();                                                 \
  static const bool name##_added = qnn_llama::test::add(#name, name); \
  static void name()

#define CHECK(...)                                                                         \
  do {                                                                                     \
    if (!(__VA_ARGS__)) {                                                                  \
      throw std::logic_error(qnn_llama::cat(__FILE__, ":", __LINE__, ": ", #__VA_ARGS__)); \
    }                                                                                      \
  } while (false)

#define CHECK_FAILS(code, words, ...) \
  CHECK(qnn_llama::test::fails(qnn_llama::Code::code, words, [&] { __VA_ARGS__; }))

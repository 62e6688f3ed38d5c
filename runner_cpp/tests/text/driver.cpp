// Lets the Python tests and benchmark call the text library: a JSON request a line on standard
// input, and a JSON answer a line. Texts travel as hexadecimal, so that they can be invalid UTF-8.
//
//   qnn_llama_text_driver TABLES
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <iostream>
#include <new>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "tokenizer/tokenizer.h"

static size_t allocations = 0;

void* operator new(size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace qnn_llama {
namespace {

std::string read_all(const char* path) {
  return cat(std::ifstream(path, std::ios::binary).rdbuf());
}

std::string from_hex(const Json& json) {
  const std::string& hex = json.string();
  const auto digit = [](char c) { return c <= '9' ? c - '0' : c - 'a' + 10; };
  std::string bytes;
  for (size_t i = 0; i + 1 < hex.size(); i += 2) bytes += digit(hex[i]) * 16 + digit(hex[i + 1]);
  return bytes;
}

std::string to_json(const std::vector<int32_t>& ids) {
  return Json::array(ids.begin(), ids.end()).text();
}

std::string encode(const Tokenizer& tokenizer, const Json& request) {
  const auto controls =
      request["controls"].boolean() ? ControlTokens::kRecognised : ControlTokens::kAsText;
  return to_json(tokenizer.encode(from_hex(request["encode"]), controls));
}

std::string offsets(const Tokenizer& tokenizer, const Json& request) {
  std::vector<size_t> found;
  tokenizer.encode(from_hex(request["offsets"]), ControlTokens::kRecognised, &found);
  return Json::array(found.begin(), found.end()).text();
}

// The pieces are written as they are: the reader fails on one that is not valid UTF-8.
std::string decode(const Tokenizer& tokenizer, const Json& request) {
  TextDecoder decoder(tokenizer);
  decoder.reset(request["continuation"].boolean());
  std::vector<Json> pieces;
  for (const Json& id : request["decode"].array()) {
    const size_t before = allocations;
    const std::string_view piece = decoder.push(id.integer());
    if (allocations != before) throw std::logic_error("decoding a token allocated memory");
    pieces.push_back(piece);
  }
  pieces.push_back(decoder.flush());
  return Json::array(pieces.begin(), pieces.end()).text();
}

std::string seconds_to_encode(const Tokenizer& tokenizer, const Json& request) {
  std::vector<std::string> texts;
  for (const Json& text : request["time"].array()) texts.push_back(from_hex(text));
  const std::clock_t start = std::clock();
  for (const std::string& text : texts) tokenizer.encode(text, ControlTokens::kRecognised);
  return cat(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
}

void serve(const char* tables_path) {
  const std::string tables = read_all(tables_path);
  const Tokenizer tokenizer(tables.data(), tables.size());

  for (std::string line; std::getline(std::cin, line);) {
    const Json request = Json::parse(line);
    try {
      std::cout << (request.find("encode")    ? encode(tokenizer, request)
                    : request.find("offsets") ? offsets(tokenizer, request)
                    : request.find("decode")  ? decode(tokenizer, request)
                                              : seconds_to_encode(tokenizer, request));
    } catch (const Error& error) {
      std::cout << Json(error.what()).text();
    }
    std::cout << '\n';
  }
}

}  // namespace
}  // namespace qnn_llama

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  try {
    qnn_llama::serve(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

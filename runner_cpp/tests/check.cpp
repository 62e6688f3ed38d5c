// Runs every test, or those whose name holds the first argument.
#include "check.h"

#include <malloc.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>

#include "base/os.h"

namespace qnn_llama::test {
namespace {

std::string folder;

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

void* counted(void* block) {
  if (!block) throw std::bad_alloc();
  ++allocations;
  live_bytes += malloc_usable_size(block);
  return block;
}

[[gnu::noinline]] void release(void* block) {
  live_bytes -= malloc_usable_size(block);
  std::free(block);
}

}  // namespace

size_t allocations = 0, live_bytes = 0, failing_size = 0;

bool add(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

std::string temporary(const std::string& name) { return folder + "/" + name; }

std::string read_file(const std::string& path) { return std::string(MappedFile(path).bytes()); }

std::string write_file(const std::string& name, const std::string& bytes) {
  AtomicFile file(temporary(name));
  file.write(bytes);
  file.commit();
  return temporary(name);
}

}  // namespace qnn_llama::test

using namespace qnn_llama::test;

void* operator new(size_t size) {
  return counted(failing_size && size == failing_size ? nullptr : std::malloc(size));
}
void* operator new(size_t size, const std::nothrow_t&) noexcept { return operator new(size); }
void* operator new(size_t size, std::align_val_t to) { return counted(memalign(size_t(to), size)); }
void operator delete(void* block) noexcept { release(block); }
void operator delete(void* block, size_t) noexcept { release(block); }
void operator delete(void* block, std::align_val_t) noexcept { release(block); }

int main(int argc, char** argv) {
  folder = std::filesystem::temp_directory_path() / "qnn_llama_tests.XXXXXX";
  if (!mkdtemp(folder.data())) return 1;
  int ran = 0, failed = 0;
  for (const auto& [name, body] : tests()) {
    if (argc > 1 && name.find(argv[1]) == name.npos) continue;
    ++ran;
    try {
      body();
    } catch (const std::exception& error) {
      ++failed;
      std::cout << "FAILED " << name << ": " << error.what() << std::endl;
    }
  }
  std::filesystem::remove_all(folder);
  std::cout << ran - failed << " of " << ran << " tests passed\n";
  return failed > 0 || ran == 0;
}

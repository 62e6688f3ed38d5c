// Calls the parts of base/os.h that no request reaches. The first argument names one.
#include <windows.h>

#include <iostream>

#include "base/error.h"
#include "base/os.h"

using namespace qnn_llama;

namespace {

void write_file(const std::string& path, const std::string& how) {
  AtomicFile file(path, AtomicFile::kPrivate);
  file.write("draft, which is longer");
  if (how == "killed") TerminateProcess(GetCurrentProcess(), 9);
  file.rewind();
  file.write("final");
  if (how == "whole") file.commit();
}

void run(const std::vector<std::string>& words) {
  if (words[1] == "write") write_file(words[2], words[3]);
  if (words[1] == "tail") {
    const MappedFile file(words[2]);
    file.release_pages();
    std::cout << file.bytes().size() << ' ' << file.bytes().substr(file.bytes().size() - 3);
  }
  if (words[1] == "fastrpc") {
    void* library = os::load_fast_rpc();
    void* call = library ? os::find_symbol(library, "rpcmem_alloc") : nullptr;
    std::cout << (call ? os::library_folder(call) : "none");
  }
  if (words[1] == "date") {  // year, month, day, seconds and a pattern
    std::tm date{};
    date.tm_year = std::stoi(words[2]) - 1900;
    date.tm_mon = std::stoi(words[3]) - 1;
    date.tm_mday = std::stoi(words[4]);
    date.tm_sec = std::stoi(words[5]);
    std::cout << os::format_date(os::normalized(date), words[6]);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(os::start_command(argc, argv));
  } catch (const Error& error) {
    std::cerr << error.what();
    return 1;
  }
}

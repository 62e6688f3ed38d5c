// Files that appear whole, and messages that are safe to print.
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/os.h"
#include "base/printable.h"
#include "check.h"

using namespace qnn_llama;
using test::read_file;
using test::temporary;
using test::write_file;
namespace fs = std::filesystem;

namespace {

bool links_forbidden = false;

std::string new_folder(const std::string& name) {
  fs::create_directory(temporary(name));
  return temporary(name) + "/";
}

int entries(const std::string& folder) { return std::distance(fs::directory_iterator(folder), {}); }
int mode_of(const std::string& path) { return static_cast<int>(fs::status(path).permissions()); }

void write_private(const std::string& path, const std::string& bytes) {
  AtomicFile file(path, AtomicFile::kPrivate);
  file.write(bytes);
  file.commit();
}

}  // namespace

// Takes the place of the C library's, so as to refuse as Android does.
extern "C" int linkat(int from_folder, const char* from, int to_folder, const char* to,
                      int flags) noexcept {
  if (!links_forbidden) return syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
  errno = EACCES;
  return -1;
}

TEST(a_replaced_file_keeps_its_mode_and_a_new_one_gets_its_own) {
  for (const bool forbidden : {true, false}) {
    links_forbidden = forbidden;
    const std::string folder = new_folder(cat("modes", forbidden)), path = folder + "file";
    write_private(path, "new");
    CHECK(mode_of(path) == 0600);
    for (const int mode : {0666, 0640, 0400}) {
      chmod(path.c_str(), mode);
      const std::string bytes = cat(std::string(100000, 'x'), mode);
      write_private(path, bytes);
      CHECK(mode_of(path) == mode && read_file(path) == bytes && entries(folder) == 1);
    }
  }
  const mode_t before = umask(027);
  CHECK(mode_of(write_file("shared", "")) == 0640);
  umask(before);
}

TEST(a_link_is_written_through_even_if_its_target_is_missing) {
  const std::string folder = new_folder("links"), name(255, 'n');
  fs::create_symlink(name, folder + "near");
  fs::create_symlink("links/near", temporary("far"));
  for (const char* bytes : {"first", "second"}) {
    write_private(temporary("far"), bytes);
    CHECK(read_file(folder + name) == bytes && fs::is_symlink(temporary("far")));
  }
  fs::create_symlink("loop", folder + "loop");
  CHECK_FAILS(kIo, "cannot write", write_private(folder + "loop", ""));
}

TEST(a_writer_that_fails_or_is_killed_leaves_nothing) {
  const std::string folder = new_folder("killed"), path = write_file("killed/file", "old");
  AtomicFile(path).write("half");
  const pid_t child = fork();
  if (child == 0) {
    AtomicFile file(path);
    file.write(std::string(100000, 'x'));
    raise(SIGKILL);
  }
  waitpid(child, nullptr, 0);
  CHECK(read_file(path) == "old" && entries(folder) == 1);

  AtomicFile blocked(folder + "blocked");
  fs::create_directory(folder + "blocked");
  CHECK_FAILS(kIo, "Is a directory", blocked.commit());
  CHECK(entries(folder) == 2);

  // What a kill in the middle of commit() leaves goes with the next commit().
  const std::string live = write_file(cat("killed/.qnn_llama.", getpid(), ".1.part"), "");
  const std::string stale = write_file(cat("killed/.qnn_llama.", child, ".1.part"), "");
  write_private(path, "new");
  CHECK(fs::exists(live) && !fs::exists(stale));
}

TEST(printable_escapes_control_characters_and_keeps_the_rest) {
  CHECK(printable("é\x1b[2J\r\n\x7f\xc2\x9b\xe2\x80\xa8\x9b\n  fix: 😀") ==
        "é\\x1b[2J\\x0d\\x0a\\x7f\\x9b\\u2028\xEF\xBF\xBD\n  fix: 😀");
}

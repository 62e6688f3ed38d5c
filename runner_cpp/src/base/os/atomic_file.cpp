// AtomicFile, of base/os.h.
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <random>

#include "base/bytes.h"
#include "base/error.h"
#include "base/os.h"

namespace qnn_llama {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPartStart = ".qnn_llama.";  // then the writer's process id
constexpr int kMaxLinks = 40;

// Removes what a process left that was killed in the middle of commit().
void remove_stale_parts(const std::string& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!starts_with(name, kPartStart) || entry->path().extension() != ".part") continue;
    const pid_t writer = std::atoi(name.c_str() + kPartStart.size());
    if (writer > 0 && kill(writer, 0) != 0 && errno == ESRCH) unlink(entry->path().c_str());
  }
}

}  // namespace

std::string resolved(const std::string& path) {
  std::error_code error;
  fs::path result = fs::absolute(path, error);
  // weakly_canonical alone would stop at a link whose target is missing.
  for (int links = 0; links < kMaxLinks && fs::is_symlink(result, error); ++links) {
    result = result.parent_path() / fs::read_symlink(result, error);
  }
  const fs::path canonical = fs::weakly_canonical(result, error);
  return error ? result : canonical;
}

AtomicFile::AtomicFile(std::string path, unsigned mode)
    : path_(std::move(path)),
      target_(resolved(path_)),
      folder_(target_.substr(0, target_.rfind('/') + 1)),
      part_(cat(folder_, kPartStart, getpid(), ".", std::random_device()(), ".part")),
      mode_(mode) {
  struct stat status;
  if (stat(path_.c_str(), &status) != 0) {
    if (errno != ENOENT) fail();
  } else if (!S_ISREG(status.st_mode)) {
    throw Error(Code::kIo, cat("cannot write ", path_, ": it is not a regular file"),
                "give the name of a file");
  }
  file_ = create(folder_, O_TMPFILE);
  if (file_) return;
  file_ = create(part_, O_CREAT | O_EXCL);  // NFS and FAT have no O_TMPFILE
  if (!file_) fail();
  unlink(part_.c_str());
}

// An empty file that nobody can read who cannot read the target. Null if it fails.
AtomicFile::Stream AtomicFile::create(const std::string& name, int flags) const {
  struct stat old;
  const bool replaces = stat(target_.c_str(), &old) == 0;
  const int descriptor =
      open(name.c_str(), flags | O_RDWR | O_CLOEXEC, replaces ? old.st_mode & S_IRWXU : mode_);
  if (descriptor < 0) return {nullptr, std::fclose};
  if (replaces) {
    // Only root can keep the owner. The group's rights must not pass to another group.
    const bool same_group = fchown(descriptor, old.st_uid, old.st_gid) == 0 ||
                            fchown(descriptor, static_cast<uid_t>(-1), old.st_gid) == 0;
    fchmod(descriptor, old.st_mode & (same_group ? 0777 : 0707));  // FAT has no modes to set
  }
  return {fdopen(descriptor, "w+b"), std::fclose};
}

void AtomicFile::write(std::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail();
}

void AtomicFile::rewind() {
  if (std::fseek(file_.get(), 0, SEEK_SET) != 0) fail();
}

void AtomicFile::commit() {
  remove_stale_parts(folder_);
  sync(file_.get());
  const std::string unnamed = cat("/proc/self/fd/", fileno(file_.get()));
  try {
    // Linking needs O_TMPFILE, and Android forbids it to apps.
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, part_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      copy_to(part_);
    }
    if (std::rename(part_.c_str(), target_.c_str()) != 0) fail();
  } catch (...) {
    unlink(part_.c_str());
    throw;
  }
}

void AtomicFile::copy_to(const std::string& name) {
  const Stream copy = create(name, O_CREAT | O_EXCL);
  if (!copy) fail();
  rewind();
  char block[1 << 14];
  while (const size_t size = std::fread(block, 1, sizeof block, file_.get())) {
    if (std::fwrite(block, 1, size, copy.get()) != size) fail();
  }
  if (std::ferror(file_.get())) fail();
  sync(copy.get());
}

void AtomicFile::sync(std::FILE* file) const {
  if (std::fflush(file) != 0 || fsync(fileno(file)) != 0) fail();
}

void AtomicFile::fail() const {
  throw Error(Code::kIo, cat("cannot write ", path_, ": ", std::strerror(errno)),
              "check that the folder exists, is writable and has space");
}

}  // namespace qnn_llama

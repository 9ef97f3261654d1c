// Writing files whole or not at all, and clearing away what a killed writer left.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <utility>

#include "formats/file.h"
#include "ir/fail.h"
#include "platform/system.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;

constexpr int kLongestLinkChain = 40;               // as in Linux
constexpr time_t kLongestPauseSeconds = 24 * 3600;  // of a writer that still means to finish

/// Follows links in the last part of the path, even to a file that does not exist yet.
std::string resolve_links(std::filesystem::path path) {
  std::error_code error;
  for (int hop = 0; hop < kLongestLinkChain && is_symlink(path, error); ++hop) {
    path = path.parent_path() / read_symlink(path, error);
  }
  return path;
}

std::string folder_of(const std::string& path) { return std::filesystem::path(path).parent_path() / "."; }

/// Tries names in `folder` until `create` finds one free. Gives "" if it fails for another reason.
/// The caller locks what it has made, for as long as it works on it.
template <class Create>
std::string claim_partial(const std::string& folder, const Create& create) {
  static std::atomic<unsigned> count = 0;
  do {
    std::string name = fmt::format("{}/.cotan-{}-{}.partial", folder, getpid(), count++);
    if (create(name.c_str())) return name;
  } while (errno == EEXIST);
  return "";
}

/// The lock speaks for a writer on another machine or in another container, and the process's number for one that has
/// no lock yet. Where there are no locks, or another process has that number by now, only age can tell.
bool is_abandoned(const fs::path& path) {
  const std::string name = path.filename();
  int process = 0, length = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the width bounds it, and `length` shows a match
  std::sscanf(name.c_str(), ".cotan-%9d-%*u.partial%n", &process, &length);
  if (length != name.size()) return false;
  const int descriptor = open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool is_free = flock(descriptor, LOCK_SH | LOCK_NB) == 0, is_locked = !is_free && errno == EWOULDBLOCK;
  const bool has_ended = kill(process, 0) != 0 && errno == ESRCH;
  struct stat status{};
  const bool is_old = fstat(descriptor, &status) == 0 && std::time(nullptr) - status.st_mtime > kLongestPauseSeconds;
  close(descriptor);
  return (is_free && has_ended) || (!is_locked && is_old);
}

}  // namespace

FileWriter::FileWriter(std::string path) : path_(std::move(path)) {
  struct stat status{};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    check(descriptor_ >= 0);
    return;
  }
  target_ = resolve_links(path_);
  descriptor_ = open_unnamed_file(folder_of(target_));
  if (descriptor_ < 0) {
    temporary_ = claim_partial(folder_of(target_), [&](const char* name) {
      descriptor_ = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      return descriptor_ >= 0;
    });
  }
  check(descriptor_ >= 0);
  flock(descriptor_, LOCK_EX | LOCK_NB);
  if (exists) fchmod(descriptor_, status.st_mode & 0777);
}

FileWriter::~FileWriter() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void FileWriter::check(bool succeeded) const {
  if (!succeeded) fail_with_errno(path_, "write");
}

void FileWriter::require_room(uint64_t bytes) const {
  if (target_.empty()) return;
  rlimit limit{};
  struct statvfs disk{};
  const bool is_too_large = getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur;
  const bool knows_disk = fstatvfs(descriptor_, &disk) == 0 && disk.f_blocks > 0;  // some file systems give only zeros
  errno = is_too_large ? EFBIG : ENOSPC;
  check(!is_too_large && (!knows_disk || bytes <= uint64_t{disk.f_bfree} * disk.f_frsize));
}

void FileWriter::write(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write_without_signals(descriptor_, bytes.first(std::min(bytes.size(), kLargestTransfer)));
    check(count >= 0 || errno == EINTR);
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
}

void FileWriter::seek(uint64_t position) { check(lseek(descriptor_, position, SEEK_SET) >= 0); }

void FileWriter::commit() {
  if (target_.empty()) return;
  check(flush_to_disk(descriptor_));
  if (temporary_.empty()) {
    temporary_ = claim_partial(folder_of(target_), [&](const char* name) { return name_file(descriptor_, name); });
    check(!temporary_.empty());
  }
  check(rename(temporary_.c_str(), target_.c_str()) == 0);
  close(descriptor_);
  temporary_.clear();
  // The rename survives a power cut only once the folder is on disk. The file is whole either way.
  descriptor_ = open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ >= 0) fsync(descriptor_);
}

void write_file(const std::string& path, Bytes bytes) {
  FileWriter file(path);
  file.write(bytes);
  file.commit();
}

ScratchFolder::ScratchFolder(const fs::path& parent) {
  path_ = claim_partial(parent, [](const char* name) { return mkdir(name, 0700) == 0; });
  if (path_.empty()) throw fs::filesystem_error("mkdir", parent, {errno, std::generic_category()});
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  flock(descriptor_, LOCK_EX | LOCK_NB);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  close(descriptor_);
}

void clear_partial_files(const std::string& path) {
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder_of(resolve_links(path)), error), end; !error && entry != end;
       entry.increment(error)) {
    if (is_abandoned(entry->path())) fs::remove_all(entry->path(), ignored);
  }
}

}  // namespace cotan

// Reading and mapping files, and writing them whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cotan/error.h"

namespace cotan {

using Bytes = std::span<const std::byte>;

inline constexpr size_t kLargestTransfer = size_t{1} << 30;  // macOS refuses a read or write of 2 GiB

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

/// A file's contents, aligned to a cache line. They stay valid while `owner` lives, so tensors can wrap them.
struct FileContents {
  Bytes bytes;
  std::shared_ptr<const void> owner;
};

/// Any write to a file, or another file in its place, gives another stamp.
struct FileStamp {
  uint64_t inode, size;
  int64_t modified;
  bool operator==(const FileStamp&) const = default;
};
/// Nothing unless there is a regular file.
std::optional<FileStamp> stamp_of(const std::string& path);

// All that follows throws `ErrorKind::BadFile`, with the path and the cause.

[[noreturn]] void fail_with_errno(const std::string& path, const char* action);

/// A copy, which later changes to the file cannot reach. A pipe is read to its end.
FileContents read_file(const std::string& path);
/// A read-only mapping, or a copy where the file cannot be mapped.
FileContents map_file(const std::string& path);
/// Whether the bytes lie in a mapping that `map_file` or `WatchedFile` made.
bool is_mapped(Bytes bytes);

/// A mapping of a file that somebody else may rewrite or cut short. It never raises SIGBUS, and what was read from it
/// counts once `check` has passed.
class WatchedFile {
 public:
  static WatchedFile open(const std::string& path);
  /// The part of a file that `memory` is a mapping of, whoever made that. Nothing for other memory.
  static std::optional<WatchedFile> behind(Bytes memory);

  const FileContents& contents() const { return contents_; }
  /// Throws if the file has changed since cotan mapped it.
  void check() const;

 private:
  struct Watch;
  WatchedFile(std::shared_ptr<Watch> watch, FileContents contents);

  FileContents contents_;
  std::shared_ptr<Watch> watch_;
};

/// What `read` makes of a file's mapped contents. A change of the file is reported in place of the errors that it
/// causes.
template <class Read>
auto read_watched(const std::string& path, const Read& read) {
  const WatchedFile file = WatchedFile::open(path);
  try {
    auto result = read(file.contents());
    file.check();
    return result;
  } catch (const Error&) {
    file.check();
    throw;
  }
}

bool is_lfs_pointer(Bytes bytes);
/// For bytes that failed to parse: what they are instead, such as "a Git LFS pointer; run `git lfs pull`...", or "".
std::string identify_file(Bytes bytes);

/// Writes beside `path`, and moves the result there on `commit`. Until then, and after any failure or kill, `path`
/// keeps what it had. A symbolic link is written through; a pipe or a device is written directly.
class FileWriter {
 public:
  explicit FileWriter(std::string path);
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  ~FileWriter();

  /// Throws if so many bytes cannot fit, on the disk or under the limit on file size.
  void require_room(uint64_t bytes) const;
  /// Unbuffered, so give it large pieces.
  void write(Bytes bytes);
  /// Moves the place of the next write, for formats that patch their headers.
  void seek(uint64_t position);
  void commit();

 private:
  void check(bool succeeded) const;

  std::string path_;       ///< As the user gave it.
  std::string target_;     ///< With links resolved. Empty when writing directly.
  std::string temporary_;  ///< Empty while the new file has no name.
  int descriptor_ = -1;
};

void write_file(const std::string& path, Bytes bytes);

/// A new, hidden folder that is removed, with all that it holds, at the end. It throws `filesystem_error`.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// Removes the unfinished files and scratch folders that killed processes left where `path` would be written.
void clear_partial_files(const std::string& path);

}  // namespace cotan

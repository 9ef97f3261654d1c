// Reading and mapping files, and writing them whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace cotan {

using Bytes = std::span<const std::byte>;

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

/// A file's contents, aligned to a cache line. They stay valid while `owner` lives, so tensors can wrap them.
struct FileContents {
  Bytes bytes;
  std::shared_ptr<const void> owner;
};

// Both throw `ErrorKind::BadFile`, with the path and the cause.

/// A copy, which later changes to the file cannot reach. A pipe is read to its end.
FileContents read_file(const std::string& path);
/// A read-only mapping, or a copy where the file cannot be mapped.
FileContents map_file(const std::string& path);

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

}  // namespace cotan

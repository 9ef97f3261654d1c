// A file of text that is read in pieces, so that it may be larger than memory.
#pragma once

#include "formats/file.h"

namespace cotan::data {

inline constexpr size_t kLongestRow = 64 << 20;  // a long book has a tenth of it
inline constexpr std::string_view kByteOrderMark = "\uFEFF";

/// Where a line starts.
struct Position {
  uint64_t offset = 0;
  int64_t line = 1;
};

/// Its bytes are UTF-8 without a NUL. Safe to share between threads. It throws `ErrorKind::BadFile`.
class TextFile {
 public:
  /// Reads all of it once, to check it. With an `encoding`, what is read later is a converted copy without a name.
  TextFile(std::string path, const std::string& encoding);
  ~TextFile();

  /// Past any byte order mark.
  Position start() const { return start_; }
  uint64_t size() const { return size_; }
  /// Fewer bytes only at the end. Throws if the file has changed.
  std::string read(uint64_t offset, size_t bytes) const;

  const std::string& path() const { return path_; }
  const std::string& fingerprint() const { return fingerprint_; }
  /// "reviews.csv, line 12"
  std::string place(int64_t line) const;

 private:
  class Opened;
  class Checker;
  void convert(const std::string& encoding, Checker& checker);

  std::string path_, fingerprint_;
  std::unique_ptr<Opened> original_, converted_;
  Position start_;
  uint64_t size_ = 0;
};

/// Lines end in "\n", "\r\n" or "\r".
class LineReader {
 public:
  LineReader(const TextFile& file, Position from) : file_(file), position_(from) {}

  /// With its end, and valid until the next call. Empty after the last.
  std::string_view next();
  /// Of the next line.
  Position position() const { return position_; }

 private:
  const TextFile& file_;
  Position position_;
  std::string window_;
  size_t taken_ = 0;  ///< Of the window.
};

}  // namespace cotan::data

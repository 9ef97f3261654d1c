// The records of CSV and TSV files, by libcsv.
#pragma once

#include <vector>

#include "data/text_file.h"

namespace cotan::data {

using Cells = std::vector<std::string>;

inline constexpr size_t kMostColumns = 65'536;  // four times Excel's

struct Dialect {
  static constexpr char kNone = '\0';  ///< No `TextFile` has it.
  char separator = ',';
  char quote = '"';
};

/// One line, or several if line ends are quoted. Spaces round a cell are dropped, unless they are quoted.
struct Record {
  Position start;
  size_t bytes = 0;
  Cells cells;  ///< An empty line has none.

  size_t filled() const;
  bool is_comment() const { return !cells.empty() && cells[0].starts_with("# "); }
};

/// A quote that is not closed, or is closed amid a cell.
struct QuoteError : Error {
  explicit QuoteError(const std::string& message) : Error(ErrorKind::BadFile, message) {}
};

class RecordReader {
 public:
  RecordReader(const TextFile& file, Position from, Dialect dialect);
  ~RecordReader();

  /// Nothing after the last.
  std::optional<Record> next();
  Position position() const { return lines_.position(); }

  /// The cells of a record that `next` has given before.
  static Cells split(std::string_view record, Dialect dialect);

 private:
  class Parser;

  const TextFile& file_;
  LineReader lines_;
  std::unique_ptr<Parser> parser_;
};

}  // namespace cotan::data

// Rows of named cells, from CSV, TSV and JSON Lines files.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cotan/tokenizer.h"

namespace COTAN_PUBLIC cotan {

struct TableOptions {
  std::string encoding;  ///< As iconv names it. By default UTF-8, and other bytes are an error.
  /// Columns that the table is expected to have, which tell its header from a title above that.
  std::vector<std::string> expected;
};

enum class TableFormat {
  Delimited,  ///< CSV and TSV.
  JsonLines,
  Text,  ///< One text, in pieces.
};

/// The whole file is checked when it is opened, and then only the rows' places stay in memory.
/// Immutable, cheap to copy, and safe to share between threads. Reading a row of a file that has changed throws.
class Table {
 public:
  const std::filesystem::path& path() const;
  TableFormat format() const;
  /// For the user: the lines that were passed over, such as a title or a row of totals.
  const std::vector<std::string>& remarks() const;
  /// A column that has values but no name, such as an index, is called "".
  const std::vector<std::string>& columns() const;
  /// Letter case, spaces, commas, hyphens and underscores count only where they tell two columns apart.
  /// Throws if that leaves two.
  std::optional<size_t> find(std::string_view column) const;
  /// Throws, listing the columns, if there is no such one.
  size_t column(std::string_view name) const;

  int64_t size() const;
  /// A cell for each column. Of JSON, a string is its text, null is empty, and anything else is its JSON.
  std::vector<std::string> row(int64_t index) const;
  /// "reviews.csv, line 12", for messages.
  std::string place(int64_t index) const;
  /// Whether a cell is a number under some decimal mark.
  static bool is_number(std::string_view cell);
  /// A cell of that row as a number, by this file's decimal mark. Throws, naming the place, if it is none or unclear.
  double number(std::string_view cell, int64_t index, size_t column) const;
  /// A cell of that row as a conversation. Throws likewise.
  std::vector<Message> messages(std::string_view cell, int64_t index) const;
  /// A hash of the contents.
  const std::string& fingerprint() const;

  struct State;
  explicit Table(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// Reads .csv, .tsv and .jsonl files. A .txt or .md file is one text, cut at line ends into rows of a few kilobytes
/// in the column "text", which joined give the whole. Every line end within a cell becomes "\n", but in JSON.
Table load_table(const std::filesystem::path& path, const TableOptions& options = {});
/// Whether its extension, in any letter case, is one that `load_table` reads.
bool is_table_file(const std::filesystem::path& path);

}  // namespace cotan

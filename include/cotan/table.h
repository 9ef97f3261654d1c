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

/// The whole file is checked when it is opened, and then only the rows' places stay in memory.
/// Immutable, cheap to copy, and safe to share between threads. Reading a row of a file that has changed throws.
class Table {
 public:
  const std::filesystem::path& path() const;
  const std::vector<std::string>& columns() const;
  /// Letter case and spaces count only where they tell two columns apart.
  std::optional<size_t> find(std::string_view column) const;
  /// Throws, listing the columns, if there is no such one.
  size_t column(std::string_view name) const;

  int64_t size() const;
  /// A cell for each column. Of JSON, a string is its text, null is empty, and anything else is its JSON.
  std::vector<std::string> row(int64_t index) const;
  /// "reviews.csv, line 12", for messages.
  std::string place(int64_t index) const;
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
/// in the column "text", which joined give the whole.
Table load_table(const std::filesystem::path& path, const TableOptions& options = {});

}  // namespace cotan

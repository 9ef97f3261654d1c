// What a Table keeps of its file, and the reader of each format, which finds that.
#pragma once

#include <unordered_map>

#include "cotan/table.h"
#include "data/csv_layout.h"
#include "data/numerals.h"

namespace cotan {

struct [[gnu::visibility("hidden")]] Table::State {
  struct Row {
    data::Position start;
    size_t bytes = 0;
  };

  State(const std::filesystem::path& path, const std::string& encoding) : path(path), file(path, encoding) {}

  /// As the file has it.
  std::string text_of_row(int64_t index) const;

  std::filesystem::path path;
  data::TextFile file;
  TableFormat format = TableFormat::Text;
  std::vector<Row> rows;
  std::vector<std::string> remarks;

  std::vector<std::string> columns, folded_columns;
  std::vector<data::DecimalMark> marks;  ///< For each column.

  data::CsvLayout layout;                                 ///< Of CSV.
  std::vector<size_t> cell_of_column;                     ///< Of CSV, whose empty columns are left out.
  std::unordered_map<std::string, size_t> column_of_key;  ///< Of JSON.
};

namespace data {

/// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

// Each of these checks every row, and fills in the rest of the state.

/// The state has its `layout`.
void index_csv(Table::State& table, std::span<const std::string> expected);
void index_json_lines(Table::State& table);

Cells csv_row(const Table::State& table, std::string_view text);
Cells json_row(const Table::State& table, std::string_view text);

std::vector<Message> read_messages(std::string_view json);

}  // namespace data
}  // namespace cotan

// Writing a table back with further columns, in a form that its owner's spreadsheet opens.
#pragma once

#include <functional>

#include "cotan/table.h"
#include "data/csv_records.h"

namespace cotan::data {

struct NewColumn {
  std::string name;
  bool has_numbers = false;  ///< Spelled as in JSON.
};

struct ExtendedTable {
  std::optional<Table> source;
  std::vector<NewColumn> columns;  ///< One whose name the source has already gets a number after it.
  int64_t rows = 0;
  std::function<Cells(int64_t row)> cells;  ///< Of the new columns.
};

/// Throws unless the extension is that of CSV, TSV or JSON Lines.
void require_table_name(const std::filesystem::path& path);
/// Whole or not at all. In CSV and TSV, a cell that a spreadsheet would take for a formula gets an apostrophe first.
void write_table(const std::filesystem::path& path, ExtendedTable table);

}  // namespace cotan::data

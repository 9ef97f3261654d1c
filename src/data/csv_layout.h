// Finding a sheet's separator and its header, from its first rows.
#pragma once

#include <span>

#include "data/csv_records.h"

namespace cotan::data {

struct CsvLayout {
  Dialect dialect;
  bool states_separator = false;  ///< In a first line such as "sep=;".
  Record header;                  ///< It has no cells if the file has none.
  size_t usual_cells = 0;         ///< In a row.
  size_t titles = 0;              ///< The rows above the header that are not empty.
  size_t expected_found = 0;
};

/// The header is the first row that has the most of the `expected` names, or else the first that is about as full as
/// the rows are. The separator is the one under which that works out best.
CsvLayout find_layout(const TextFile& file, std::span<const std::string> expected);

}  // namespace cotan::data

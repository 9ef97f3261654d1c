// Finding a sheet's separator and its header, from its first rows.
#include "data/csv_layout.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "data/spelling.h"

namespace cotan::data {
namespace {

/// Of separators that do equally well the first wins: a comma is the likeliest to be part of a cell.
constexpr std::string_view kSeparators = "\t;,|";
constexpr size_t kSampleRows = 100, kSampleBytes = 4 << 20;
constexpr size_t kLongestName = 1024;
constexpr double kRegularShare = 0.8;  // of rows with the usual number of cells, below which there are no columns

using Records = std::vector<Record>;
using Names = std::set<std::string>;

/// The first rows that are not empty, as far as they can be read in that dialect. TSV need not quote at all.
Records read_sample(const TextFile& file, Position start, Dialect& dialect) {
  Records sample;
  RecordReader reader(file, start, dialect);
  try {
    for (size_t bytes = 0; sample.size() < kSampleRows && bytes < kSampleBytes;) {
      std::optional<Record> record = reader.next();
      if (!record) break;
      if (record->filled() == 0) continue;
      bytes += record->bytes;
      sample.push_back(std::move(*record));
    }
  } catch (const QuoteError&) {
    if (dialect.separator != '\t') return sample;
    dialect.quote = Dialect::kNone;
    return read_sample(file, start, dialect);
  }
  return sample;
}

size_t cell_count(const Record& record) { return record.cells.size(); }
size_t filled_count(const Record& record) { return record.filled(); }

/// Of two that are equally common, the larger.
size_t commonest(const Records& sample, size_t (*measure)(const Record&)) {
  std::map<size_t, size_t, std::greater<>> counts;
  for (const Record& record : sample) ++counts[measure(record)];
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })->first;
}

/// A word that other rows have in the same column is a value, and no name.
size_t count_names(const Record& row, const Records& sample, const Names& expected) {
  if (expected.empty()) return 0;
  std::vector<size_t> named;
  for (size_t column = 0; column < row.cells.size(); ++column) {
    const std::string& cell = row.cells[column];
    if (cell.size() <= kLongestName && expected.contains(folded(cell))) named.push_back(column);
  }
  for (const Record& other : sample) {
    if (named.empty() || other.filled() < 2 || other.cells == row.cells) continue;
    std::erase_if(named, [&](size_t at) { return at < other.cells.size() && other.cells[at] == row.cells[at]; });
  }
  return named.size();
}

/// One reading of a file, and how well it works out.
struct Reading {
  CsvLayout layout;
  size_t rows_like_header = 0;

  auto merit() const {
    return std::tuple(layout.expected_found, layout.header.cells.size() > 1, rows_like_header, -int64_t(layout.titles));
  }
};

Reading read_as(const TextFile& file, Position start, Dialect dialect, const Names& expected) {
  const Records sample = read_sample(file, start, dialect);
  CsvLayout layout{.dialect = dialect};
  if (sample.empty()) return {layout};

  layout.usual_cells = commonest(sample, cell_count);
  const size_t usually_filled = commonest(sample, filled_count);
  const auto rows_from_first = sample.end() - std::ranges::find(sample, layout.usual_cells, cell_count);
  const bool is_regular = layout.usual_cells > 1 &&
                          std::ranges::count(sample, layout.usual_cells, cell_count) >= kRegularShare * rows_from_first;
  const auto looks_like_header = [&](const Record& row) {
    const bool lacks_only_corner = row.cells[0].empty() && row.filled() + 1 == layout.usual_cells;  // over an index
    return !row.is_comment() && (lacks_only_corner || 2 * row.filled() > usually_filled);
  };

  std::pair<size_t, bool> best;
  for (size_t at = 0; at < sample.size(); ++at) {
    const Record& row = sample[at];
    const std::pair merit(count_names(row, sample, expected), (at == 0 || is_regular) && looks_like_header(row));
    if (merit <= best) continue;
    best = merit;
    layout.titles = at;
  }
  layout.header = sample[layout.titles];
  layout.expected_found = best.first;
  const size_t alike =
      std::ranges::count(std::span(sample).subspan(layout.titles), layout.header.cells.size(), cell_count);
  return {std::move(layout), alike};
}

/// Excel reads a first line such as sep=; or "sep=;" as the separator, and may save it again with more of them after.
std::optional<char> stated_separator(std::string_view line) {
  if (line.starts_with('"')) line.remove_prefix(1);
  const bool is_stated = line.size() > 4 && (line.starts_with("sep=") || line.starts_with("SEP="));
  if (!is_stated || line.find_first_not_of(line[4] + std::string("\",\r\n"), 4) != std::string_view::npos)
    return std::nullopt;
  return line[4] == '"' || line[4] == '\r' || line[4] == '\n' ? std::nullopt : std::optional(line[4]);
}

}  // namespace

CsvLayout find_layout(const TextFile& file, std::span<const std::string> expected) {
  Names names;
  for (const std::string& name : expected) names.insert(folded(name));
  names.erase("");

  LineReader lines(file, file.start());
  if (const std::optional<char> separator = stated_separator(lines.next())) {
    CsvLayout layout = read_as(file, lines.position(), {*separator}, names).layout;
    layout.states_separator = true;
    return layout;
  }
  std::optional<Reading> best;
  for (const char separator : kSeparators) {
    Reading reading = read_as(file, file.start(), {separator}, names);
    if (!best || reading.merit() > best->merit()) best = std::move(reading);
  }
  // In a single column, a comma or a semicolon is part of the text.
  if (best->layout.header.cells.size() == 1) best->layout.dialect = {.separator = Dialect::kNone};
  return best->layout;
}

}  // namespace cotan::data

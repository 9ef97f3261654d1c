// Telling a sheet's rows from what people keep round them: titles, empty rows and columns, totals and notes.
#include <algorithm>
#include <cmath>
#include <utility>

#include "data/spelling.h"
#include "data/table_state.h"
#include "text/checks.h"

namespace cotan::data {
namespace {

constexpr size_t kMostNotes = 20;
constexpr double kSumTolerance = 1e-3;    // a sheet adds up more digits than it shows
constexpr size_t kFewestRowsToTell = 10;  // among fewer, a row can be the sum of the others by chance
/// As `folded` spells them.
constexpr std::string_view kWordsForTotal[] = {
    "total", "totals", "grandtotal", "sum",   "summe", "gesamt", "gesamtergebnis", "totale", "totaal", "somme",
    "suma",  "summa",  "итого",      "всего", "合計",  "合计",   "总计",           "총계",   "합계"};

bool is_filled(const std::string& cell) { return !trimmed(cell).empty(); }

/// The cell that calls a row its total, if it has one.
const std::string* word_for_total(const Record& record) {
  constexpr size_t kLongestWord = 64;
  const auto first = std::ranges::find_if(record.cells, is_filled);
  if (first == record.cells.end() || first->size() > kLongestWord) return nullptr;
  std::string word = folded(*first);
  if (word.ends_with(':')) word.pop_back();
  return std::ranges::count(kWordsForTotal, word) > 0 ? &*first : nullptr;
}

class RowFinder {
 public:
  RowFinder(Table::State& table, std::span<const std::string> expected)
      : table_(table), header_(table.layout.header), tallies_(header_.cells.size()) {
    std::vector<std::string> names;
    for (const std::string& name : expected) names.push_back(folded(name));
    std::ranges::sort(names);
    for (size_t at = 0; at < header_.cells.size(); ++at) {
      if (!is_filled(header_.cells[at])) continue;
      named_cells_ = at + 1;
      if (std::ranges::binary_search(names, folded(header_.cells[at]))) needed_.push_back(at);
    }
    has_values_.resize(header_.cells.size());
  }

  void take(Record record) {
    if (record.filled() == 0) {
      follows_gap_ = true;
    } else if (repeats_header(record)) {
      ++repeated_headers_;
    } else if (may_be_note(record)) {
      notes_.push_back(std::move(record));
    } else {
      for (Record& row : std::exchange(notes_, {})) add_row(std::move(row));
      add_row(std::move(record));
      follows_gap_ = false;
    }
  }

  void finish() {
    const DecimalMark usual_mark = sheet_mark(tallies_, table_.layout.dialect.separator == ';');
    for (size_t at = 0; at < header_.cells.size(); ++at) {
      if (!is_filled(header_.cells[at]) && !has_values_[at]) continue;
      table_.columns.emplace_back(trimmed(header_.cells[at]));
      table_.cell_of_column.push_back(at);
      table_.marks.push_back(tallies_[at].mark(usual_mark));
    }
    if (const size_t titles = table_.layout.titles)
      remark(header_.start.line, fmt::format("this is the header; passing over {} above it", count_rows(titles)));
    if (repeated_headers_ > 0)
      remark(header_.start.line, fmt::format("passing over {} with this header again", count_rows(repeated_headers_)));
    if (ends_in_totals(usual_mark)) {
      table_.rows.pop_back();
      remark(last_.start.line, "passing over the totals");
    }
    if (!notes_.empty())
      remark(notes_[0].start.line, fmt::format("passing over {} of notes below the table", count_rows(notes_.size())));
  }

 private:
  static std::string count_rows(size_t count) { return fmt::format("{} {}", count, count == 1 ? "row" : "rows"); }
  void remark(int64_t line, std::string_view text) {
    table_.remarks.push_back(fmt::format("{}: {}", table_.file.place(line), text));
  }

  /// The first cell may have the byte order mark of a file that was joined on.
  bool repeats_header(const Record& record) const {
    const Cells &cells = record.cells, &names = header_.cells;
    return named_cells_ > 1 && std::equal(cells.begin() + 1, cells.end(), names.begin() + 1, names.end()) &&
           (cells[0] == names[0] ||
            (cells[0].starts_with(kByteOrderMark) && cells[0].find(names[0]) != std::string::npos));
  }

  bool has_right_cells(const Record& record) const {
    const size_t count = record.cells.size(), width = header_.cells.size();
    if (count <= width) return count >= named_cells_;
    // Every row may end in a separator. But where only some do, their cells may have moved.
    return count == table_.layout.usual_cells &&
           std::none_of(&record.cells[width], record.cells.data() + count, is_filled);
  }

  /// A note stands apart below the table, and could not serve as a row. It is one only if no row follows.
  bool may_be_note(const Record& record) const {
    if (named_cells_ < 2 || table_.rows.empty() || notes_.size() == kMostNotes) return false;
    if (record.is_comment() && !has_right_cells(record)) return true;
    if (record.filled() > 1 || !(follows_gap_ || word_for_total(last_))) return false;
    const auto has = [&](size_t at) { return is_filled(record.cells[at]); };
    return !has_right_cells(record) || needed_.empty() || !std::ranges::all_of(needed_, has);
  }

  void add_row(Record record) {
    if (!has_right_cells(record)) {
      const size_t count = record.cells.size(), width = header_.cells.size();
      fail(ErrorKind::BadFile, "{}: the row that starts with {} has {} {}, but the header in line {} has {}; {}",
           table_.file.place(record.start.line), excerpt(record.cells[0]), count, count == 1 ? "cell" : "cells",
           header_.start.line, width,
           count > width ? "put a cell in quotes if it holds the separator"
                         : "fill it up, put a cell with a line end in quotes, or leave an empty line above a note");
    }
    record.cells.resize(header_.cells.size());
    for (size_t at = 0; at < record.cells.size(); ++at) {
      tallies_[at].add(record.cells[at]);
      if (!has_values_[at]) has_values_[at] = is_filled(record.cells[at]);
    }
    table_.rows.push_back({record.start, record.bytes});
    last_ = std::move(record);
  }

  /// The last row has the totals if it says so and adds up. One that does only one of these is for the user to judge.
  bool ends_in_totals(DecimalMark usual_mark) const {
    size_t numbers = 0, sums = 0, telling_sums = 0;
    for (size_t at = 0; at < last_.cells.size(); ++at) {
      const ColumnTally& tally = tallies_[at];
      const bool has_commas = tally.mark(usual_mark) == DecimalMark::Comma;
      const auto value = read_numeral(last_.cells[at]).value(has_commas ? DecimalMark::Comma : DecimalMark::Point);
      if (!value) continue;
      const double above = (has_commas ? tally.sum_with_comma : tally.sum_with_point) - *value;
      const bool is_sum = std::abs(above - *value) <= kSumTolerance * std::abs(*value);
      ++numbers;
      sums += is_sum;
      telling_sums += is_sum && *value > 1 && !tally.has_negatives;
    }
    if (numbers == 0 || table_.rows.size() < 2) return false;

    const std::string* word = word_for_total(last_);
    const bool says_so = word && last_.filled() == numbers + 1;
    if (says_so && sums > 0) return true;
    const bool adds_up = sums == numbers && telling_sums > 0 && table_.rows.size() > kFewestRowsToTell;
    text::check_file(!says_so && !adds_up, "{}: {}; remove the row, or move it up if it is data",
                     table_.file.place(last_.start.line),
                     says_so ? fmt::format("the last row says {}, but is not the sum of those above", excerpt(*word))
                             : "the last row is the sum of those above, but does not say \"Total\"");
    return false;
  }

  Table::State& table_;
  const Record& header_;
  size_t named_cells_ = 0;      ///< Up to the header's last name.
  std::vector<size_t> needed_;  ///< The cells of the expected columns.

  std::vector<ColumnTally> tallies_;
  std::vector<bool> has_values_;
  Record last_;
  std::vector<Record> notes_;
  bool follows_gap_ = false;
  size_t repeated_headers_ = 0;  ///< As where files were joined.
};

/// A file without a header would lose its first row. But pandas calls columns 0, 1, 2 and so on.
void require_names(const Table::State& table) {
  const Record& header = table.layout.header;
  if (table.layout.expected_found > 0) return;
  int count = 0;
  for (const std::string& cell : header.cells) {
    text::check_file(!read_numeral(cell).is_number() || cell == std::to_string(count++),
                     "{}: {} is a number, where the columns' names should be; add a line with names above it, or if "
                     "this is the header, name one of its columns with --text or --target",
                     table.file.place(header.start.line), excerpt(cell));
  }
}

void find_rows(Table::State& table, std::span<const std::string> expected) {
  const Record& header = table.layout.header;
  // Without a header the file is empty, or has a fault in its first row that the reader will name.
  RecordReader reader(table.file, header.cells.empty() ? table.file.start() : header.start, table.layout.dialect);
  reader.next();
  RowFinder finder(table, expected);
  while (std::optional<Record> record = reader.next()) finder.take(std::move(*record));
  finder.finish();
}

}  // namespace

void index_csv(Table::State& table, std::span<const std::string> expected) {
  table.format = TableFormat::Delimited;
  require_names(table);
  try {
    find_rows(table, expected);
  } catch (const QuoteError&) {
    if (table.layout.dialect.separator != '\t') throw;
    table.layout.dialect.quote = Dialect::kNone;  // a spreadsheet's TSV quotes as CSV does, and others not at all
    table.rows.clear();
    find_rows(table, expected);
  }
}

Cells csv_row(const Table::State& table, std::string_view text) {
  Cells cells = RecordReader::split(text, table.layout.dialect), row;
  cells.resize(table.layout.header.cells.size());
  for (const size_t at : table.cell_of_column) row.push_back(std::move(cells[at]));
  return row;
}

}  // namespace cotan::data

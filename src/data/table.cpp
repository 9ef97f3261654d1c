// Opening a table by its extension, and reading its rows again.
#include <algorithm>

#include "data/spelling.h"
#include "data/table_state.h"
#include "ir/format.h"
#include "text/checks.h"
#include "text/utf8.h"

namespace cotan {
namespace {

constexpr size_t kPieceBytes = 4096;  // about a thousand tokens

std::optional<TableFormat> format_of(const std::filesystem::path& path) {
  const std::string extension = data::extension_of(path);
  if (extension == ".csv" || extension == ".tsv" || extension == ".tab") return TableFormat::Delimited;
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return TableFormat::JsonLines;
  if (extension == ".txt" || extension == ".md") return TableFormat::Text;
  return std::nullopt;
}

/// How much of `text` makes a piece. It ends where a tokenizer would end a token, if it can: before the first word of a
/// line, or else before a space. A line end counts as one byte, so that a text from Windows is cut in the same places.
size_t piece_size(std::string_view text) {
  size_t before_line = 0, before_space = 0, before_character = 0, counted = 0;
  for (size_t at = 1; at < text.size(); ++at) {
    const char previous = text[at - 1], next = text[at];
    if (previous == '\r' && next == '\n') continue;
    if (++counted > kPieceBytes) return before_line ? before_line : (before_space ? before_space : before_character);
    if ((previous == '\n' || previous == '\r') && static_cast<uint8_t>(next) > ' ') before_line = at;
    if (next == ' ' && previous != ' ') before_space = at;
    if (!text::is_continuation(next)) before_character = at;
  }
  return text.size();
}

void index_text(Table::State& table) {
  table.columns = {"text"};
  table.marks = {data::DecimalMark::LikelyPoint};
  for (data::Position at = table.file.start(); at.offset < table.file.size();) {
    std::string piece = table.file.read(at.offset, 2 * kPieceBytes + 3);
    piece.resize(piece_size(piece));
    table.rows.push_back({at, piece.size()});
    at = {at.offset + piece.size(), at.line + std::ranges::count(data::with_plain_line_ends(piece), '\n')};
  }
}

/// Excel calls its tab-separated files .txt. Only the expected names tell one from a text.
bool is_sheet(Table::State& table, std::span<const std::string> expected) {
  if (std::ranges::all_of(expected, [](const std::string& name) { return name == "text"; })) return false;
  table.layout = data::find_layout(table.file, expected);
  return table.layout.expected_found > 0 && table.layout.dialect.separator == '\t';
}

const Table::State::Row& row_at(const Table::State& table, int64_t index) {
  require(index >= 0 && index < std::ssize(table.rows), "{} has {} rows, and no row {}", table.file.path(),
          table.rows.size(), index);
  return table.rows[index];
}

}  // namespace

std::string data::extension_of(const std::filesystem::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return extension;
}

bool is_table_file(const std::filesystem::path& path) { return format_of(path).has_value(); }

Table load_table(const std::filesystem::path& path, const TableOptions& options) {
  const std::optional<TableFormat> format = format_of(path);
  text::check_supported(format.has_value(), "{}: a table is a .csv, .tsv, .jsonl or .txt file; save it as one of those",
                        path.string());
  for (const std::string& name : options.expected) text::require_utf8(name, "a column's name");
  const auto table = std::make_shared<Table::State>(path, options.encoding);
  if (format == TableFormat::Delimited) table->layout = data::find_layout(table->file, options.expected);

  if (format == TableFormat::JsonLines) {
    data::index_json_lines(*table);
  } else if (format == TableFormat::Delimited || is_sheet(*table, options.expected)) {
    data::index_csv(*table, options.expected);
  } else {
    index_text(*table);
  }
  const bool has_header = !table->layout.header.cells.empty();
  text::check_file(!table->rows.empty(), "{}: {}", path.string(),
                   has_header ? "it has a header, but no rows" : "it is empty");
  for (const std::string& column : table->columns) table->folded_columns.push_back(data::folded(column));
  return Table(table);
}

const std::filesystem::path& Table::path() const { return state_->path; }
TableFormat Table::format() const { return state_->format; }
const std::vector<std::string>& Table::remarks() const { return state_->remarks; }
const std::vector<std::string>& Table::columns() const { return state_->columns; }
int64_t Table::size() const { return std::ssize(state_->rows); }
const std::string& Table::fingerprint() const { return state_->file.fingerprint(); }

std::optional<size_t> Table::find(std::string_view column) const {
  text::require_utf8(column, "a column's name");
  const auto among = [&](const std::vector<std::string>& names, std::string_view name) -> std::optional<size_t> {
    const auto first = std::ranges::find(names, name);
    if (first == names.end()) return std::nullopt;
    const auto second = std::find(first + 1, names.end(), name);
    if (second == names.end()) return first - names.begin();
    fail(ErrorKind::BadFile, "{}: {} could be the column {} or the later {}; rename one of them", path().string(),
         data::excerpt(column), data::excerpt(columns()[first - names.begin()]),
         data::excerpt(columns()[second - names.begin()]));
  };
  if (const std::optional<size_t> exact = among(columns(), column)) return exact;
  const std::string folded = data::folded(column);
  return folded.empty() ? std::nullopt : among(state_->folded_columns, folded);
}

size_t Table::column(std::string_view name) const {
  if (const std::optional<size_t> found = find(name)) return *found;
  const std::string header = format() == TableFormat::Delimited
                                 ? fmt::format(" in its header, line {}", state_->layout.header.start.line)
                                 : "";
  fail(ErrorKind::InvalidArgument, "{} has no column {}{}; {}", path().string(), data::excerpt(name), header,
       suggest(name, columns()));
}

std::string Table::State::text_of_row(int64_t index) const {
  const Row& row = row_at(*this, index);
  return file.read(row.start.offset, row.bytes);
}

std::vector<std::string> Table::row(int64_t index) const {
  const std::string text = state_->text_of_row(index);
  switch (format()) {
    case TableFormat::Delimited: return data::csv_row(*state_, text);
    case TableFormat::JsonLines: return data::json_row(*state_, text);
    default: return {data::with_plain_line_ends(text)};
  }
}

std::string Table::place(int64_t index) const { return state_->file.place(row_at(*state_, index).start.line); }

bool Table::is_number(std::string_view cell) {
  text::require_utf8(cell, "a cell");
  return data::read_numeral(cell).is_number();
}

double Table::number(std::string_view cell, int64_t index, size_t column) const {
  require(column < columns().size(), "{} has {} columns, and no column {}", state_->file.path(), columns().size(),
          column);
  text::require_utf8(cell, "a cell");
  const data::Numeral numeral = data::read_numeral(cell);
  if (const std::optional<double> value = numeral.value(state_->marks[column])) return *value;

  const std::string subject = fmt::format("{}: the column {}", place(index), data::excerpt(columns()[column]));
  const std::string_view written = data::trimmed(cell);
  text::check_file(!written.empty(), "{} is empty, where a number is needed; fill it in, or remove the row", subject);
  text::check_file(numeral.is_number(),
                   "{} has {}, which is not a plain number such as -1234.5; correct it, or remove the row", subject,
                   data::excerpt(written));
  const auto [with_decimals, whole] =
      std::minmax({*numeral.with_point, *numeral.with_comma}, [](double a, double b) { return a * a < b * b; });
  fail(ErrorKind::BadFile, "{} has {}, which could be {} or {}; write {}0 for the first, or {} for the second", subject,
       data::excerpt(written), with_decimals, whole, written, whole);
}

std::vector<Message> Table::messages(std::string_view cell, int64_t index) const {
  text::require_utf8(cell, "a cell");
  return text::within(place(index), [&] { return data::read_messages(cell); });
}

}  // namespace cotan

// Writing a table back with further columns, in a form that its owner's spreadsheet opens.
#include "data/table_writer.h"

#include <csv.h>

#include <algorithm>
#include <set>

#include "data/spelling.h"
#include "data/table_state.h"
#include "ir/fail.h"
#include "text/json.h"
#include "text/unicode.h"

namespace cotan::data {
namespace {

constexpr size_t kFlushBytes = 1 << 20;
/// With their full-width forms, which East Asian spreadsheets take for the same.
constexpr std::u32string_view kFormulaSigns = U"=+-@\uFF1D\uFF0B\uFF0D\uFF20";

bool is_json_name(const std::filesystem::path& path) {
  return extension_of(path) == ".jsonl" || extension_of(path) == ".ndjson";
}

/// Spreadsheets may skip white space and invisible characters first.
bool may_be_formula(std::string_view cell) {
  const size_t start =
      text::skip_forward(cell, 0, [](char32_t code) { return text::is_white_space(code) || text::is_control(code); });
  if (start == cell.size()) return false;
  const bool has_sign = kFormulaSigns.find(text::character_at(cell, start).code) != std::u32string_view::npos;
  return has_sign && !read_numeral(cell).is_number();
}

/// The habits of the spreadsheet that saved the source, as far as the new file's extension allows.
struct CsvStyle {
  char separator = ',';
  bool states_separator = false;
  bool has_decimal_comma = false;
  std::string_view line_end = "\n";
};

CsvStyle style_for(const std::filesystem::path& path, const std::optional<Table>& source) {
  const bool is_tsv = extension_of(path) == ".tsv";
  CsvStyle style{.separator = is_tsv ? '\t' : ','};
  if (!source || source->format() != TableFormat::Delimited) return style;

  const Table::State& state = source->state();
  const char separator = state.layout.dialect.separator;
  const auto shows = [&](DecimalMark mark) { return std::ranges::count(state.marks, mark) > 0; };
  style.has_decimal_comma = !shows(DecimalMark::Point) && (shows(DecimalMark::Comma) || separator == ';');
  const bool keeps_separator = separator != Dialect::kNone && (separator != '\t' || extension_of(state.path) == ".csv");
  if (!is_tsv) style.separator = keeps_separator ? separator : (style.has_decimal_comma ? ';' : ',');
  style.states_separator = state.layout.states_separator && !is_tsv;
  const Record& header = state.layout.header;
  if (state.file.read(header.start.offset, header.bytes).ends_with("\r\n")) style.line_end = "\r\n";
  return style;
}

/// Any separator is quoted, since a spreadsheet may split at another one than the file's.
std::string csv_cell(std::string cell, char separator) {
  if (may_be_formula(cell)) cell.insert(0, 1, '\'');
  const bool has_separator = cell.find(separator) != std::string::npos;
  const bool is_plain = cell.find_first_of(",;\t\"\r\n") == std::string::npos && trimmed(cell).size() == cell.size();
  if (!has_separator && (is_plain || read_numeral(cell).is_number())) return cell;
  std::string quoted(csv_write(nullptr, 0, cell.data(), cell.size()), '\0');
  csv_write(quoted.data(), quoted.size(), cell.data(), cell.size());
  return quoted;
}

std::string csv_line(Cells cells, const CsvStyle& style) {
  std::string line;
  for (std::string& cell : cells) line += csv_cell(std::move(cell), style.separator) + style.separator;
  line.pop_back();
  return line.append(style.line_end);
}

Cells names_of(const ExtendedTable& table) {
  Cells names = table.source ? table.source->columns() : Cells();
  for (const NewColumn& column : table.columns) names.push_back(column.name);
  return names;
}

Cells new_cells(const ExtendedTable& table, int64_t row) {
  Cells cells = table.cells(row);
  for (const std::string& cell : cells) text::require_utf8(cell, cell);
  return cells;
}

std::string csv_row_line(const ExtendedTable& table, int64_t row, const CsvStyle& style) {
  Cells cells = table.source ? table.source->row(row) : Cells(), added = new_cells(table, row);
  for (size_t at = 0; at < added.size(); ++at) {
    if (table.columns[at].has_numbers && style.has_decimal_comma) std::ranges::replace(added[at], '.', ',');
    cells.push_back(std::move(added[at]));
  }
  return csv_line(std::move(cells), style);
}

/// A source's own JSON stays as it is, with its types.
std::string json_line(const ExtendedTable& table, int64_t row) {
  std::string members;
  const auto add = [&](std::string_view key, std::string_view value) {
    members += fmt::format("{}{}: {}", members.empty() ? "" : ", ", text::json_text(key), value);
  };
  if (table.source && table.source->format() == TableFormat::JsonLines) {
    const std::string line = table.source->state().text_of_row(row);
    const std::string_view object = trimmed(line);
    members = trimmed(object.substr(1, object.size() - 2));
  } else if (table.source) {
    const Cells cells = table.source->row(row);
    for (size_t at = 0; at < cells.size(); ++at) add(table.source->columns()[at], text::json_text(cells[at]));
  }
  const Cells added = new_cells(table, row);
  for (size_t at = 0; at < added.size(); ++at)
    add(table.columns[at].name, table.columns[at].has_numbers ? added[at] : text::json_text(added[at]));
  return '{' + members + "}\n";
}

void make_names_unique(ExtendedTable& table) {
  std::set<std::string> taken;
  if (table.source) taken = {table.source->state().folded_columns.begin(), table.source->state().folded_columns.end()};
  for (NewColumn& column : table.columns) {
    text::require_utf8(column.name, "a column's name");
    const std::string wanted = column.name;
    for (int count = 2; !taken.insert(folded(column.name)).second; ++count)
      column.name = fmt::format("{} ({})", wanted, count);
  }
}

void write_lines(const std::filesystem::path& path, std::string text, int64_t rows,
                 const std::function<std::string(int64_t row)>& line_of) {
  FileWriter file(path);
  for (int64_t row = 0; row < rows; ++row) {
    text += line_of(row);
    if (text.size() < kFlushBytes) continue;
    file.write(bytes_of(text));
    text.clear();
  }
  file.write(bytes_of(text));
  file.commit();
}

}  // namespace

void require_table_name(const std::filesystem::path& path) {
  require(is_json_name(path) || extension_of(path) == ".csv" || extension_of(path) == ".tsv",
          "{}: a table is written as .csv, .tsv or .jsonl", path.string());
}

void write_table(const std::filesystem::path& path, ExtendedTable table) {
  require_table_name(path);
  make_names_unique(table);
  if (is_json_name(path)) return write_lines(path, "", table.rows, [&](int64_t row) { return json_line(table, row); });

  const CsvStyle style = style_for(path, table.source);
  const auto line_of = [&](int64_t row) { return csv_row_line(table, row, style); };
  std::string head = csv_line(names_of(table), style);
  // Excel takes a file for UTF-8 only by its byte order mark. ASCII needs none, and other programs trip over it.
  bool is_ascii = text::is_ascii(head);
  for (int64_t row = 0; is_ascii && row < table.rows; ++row) is_ascii = text::is_ascii(line_of(row));
  if (style.states_separator) head.insert(0, fmt::format("sep={}{}", style.separator, style.line_end));
  if (!is_ascii) head.insert(0, kByteOrderMark);
  write_lines(path, std::move(head), table.rows, line_of);
}

}  // namespace cotan::data

// The records of CSV and TSV files, by libcsv.
#include "data/csv_records.h"

#include <csv.h>

#include <algorithm>
#include <utility>

#include "data/spelling.h"
#include "ir/fail.h"

namespace cotan::data {

class RecordReader::Parser {
 public:
  explicit Parser(Dialect dialect) {
    csv_init(&parser_, kStrict);
    csv_set_delim(&parser_, dialect.separator);
    csv_set_quote(&parser_, dialect.quote);
    csv_set_blk_size(&parser_, kGrowthBytes);
  }
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;
  ~Parser() { csv_free(&parser_); }

  /// False if text follows a closing quote. A lenient libcsv would then swallow rows up to the next quote. A quote amid
  /// an unquoted cell, as in 5" nails, does no such harm, and is let through.
  bool take(std::string_view text) {
    while (true) {
      text.remove_prefix(csv_parse(&parser_, text.data(), text.size(), end_cell, end_record, this));
      if (text.empty()) return true;
      if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
      if (parser_.quoted) return false;
      csv_set_opts(&parser_, CSV_REPALL_NL);
      text.remove_prefix(csv_parse(&parser_, text.data(), 1, end_cell, end_record, this));
      csv_set_opts(&parser_, kStrict);
    }
  }
  /// At the end of the text. False if a quote is still open.
  bool finish() { return csv_fini(&parser_, end_cell, end_record, this) == 0; }

  bool has_record() const { return has_record_; }
  Cells take_cells() {
    has_record_ = false;
    return std::exchange(cells_, {});
  }

 private:
  static constexpr unsigned char kStrict = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;
  static constexpr size_t kGrowthBytes = 16 << 10;  // libcsv's buffer grows in equal steps, by default of 128 bytes

  static void end_cell(void* text, size_t size, void* parser) {
    Cells& cells = static_cast<Parser*>(parser)->cells_;
    if (cells.size() <= kMostColumns) cells.push_back(with_plain_line_ends({static_cast<const char*>(text), size}));
  }
  static void end_record(int /*line_end*/, void* parser) { static_cast<Parser*>(parser)->has_record_ = true; }

  csv_parser parser_{};
  Cells cells_;
  bool has_record_ = false;
};

size_t Record::filled() const {
  return std::ranges::count_if(cells, [](const std::string& cell) { return !trimmed(cell).empty(); });
}

RecordReader::RecordReader(const TextFile& file, Position from, Dialect dialect)
    : file_(file), lines_(file, from), parser_(std::make_unique<Parser>(dialect)) {}

RecordReader::~RecordReader() = default;

std::optional<Record> RecordReader::next() {
  Record record{.start = lines_.position()};
  const auto refuse = [&](std::string_view fault) {
    throw QuoteError(fmt::format("{}: {}; put the whole cell in quotes, and write each quote within it as \"\"",
                                 file_.place(record.start.line), fault));
  };
  while (!parser_->has_record()) {
    const std::string_view line = lines_.next();
    if (line.empty()) {
      if (!parser_->finish()) refuse("a quote opens a cell, and is never closed");
      if (!parser_->has_record()) return std::nullopt;
    }
    if (record.bytes > 0 && record.bytes + line.size() > kLongestRow)
      refuse(fmt::format("a quote opens a cell, and is not closed within the limit of {} MiB", kLongestRow >> 20));
    record.bytes += line.size();
    if (!parser_->take(line)) refuse("a cell opens with a quote, and goes on after the next one");
  }
  record.cells = parser_->take_cells();
  if (record.cells.size() > kMostColumns) {
    fail(ErrorKind::Unsupported, "{}: it has more cells than the limit of {}", file_.place(record.start.line),
         kMostColumns);
  }
  return record;
}

Cells RecordReader::split(std::string_view record, Dialect dialect) {
  Parser parser(dialect);
  parser.take(record);
  parser.finish();
  return parser.take_cells();
}

}  // namespace cotan::data

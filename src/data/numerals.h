// Numbers as spreadsheets write them, in which a point and a comma can each be the decimal mark or group thousands.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace cotan::data {

enum class DecimalMark {
  Point,
  Comma,
  LikelyPoint,  ///< Nothing shows it. 1.234 is then what programs mean by it, but 1,234 is unclear.
  Unclear,
};

/// A cell's value under each decimal mark. "12" has the same under both, "1,5" has only one, and "1,234" has two.
struct Numeral {
  std::optional<double> with_point, with_comma;

  bool is_number() const { return with_point || with_comma; }
  /// Nothing if it has two values, and the mark does not choose.
  std::optional<double> value(DecimalMark mark) const;
};
/// Only finite numbers count.
Numeral read_numeral(std::string_view cell);

/// What the cells of a column show.
struct ColumnTally {
  bool shows_point = false, shows_comma = false;
  bool has_words = false, has_negatives = false;
  double sum_with_point = 0, sum_with_comma = 0;

  void add(std::string_view cell);
  /// By this column alone, or else `otherwise`.
  DecimalMark mark(DecimalMark otherwise) const;
};

/// The mark for those columns of a sheet that do not show theirs. Semicolons separate cells where the comma is
/// commonly the decimal mark.
DecimalMark sheet_mark(std::span<const ColumnTally> columns, bool has_semicolons);

}  // namespace cotan::data

// Numbers as spreadsheets write them, in which a point and a comma can each be the decimal mark or group thousands.
#include "data/numerals.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "data/spelling.h"

namespace cotan::data {
namespace {

constexpr size_t kLongestNumeral = 400;  // the largest double, written out, has 309 digits
constexpr size_t kGroupDigits = 3;
/// These group thousands under either mark: spaces of three widths, and Switzerland's apostrophes.
constexpr std::string_view kGroupMarks[] = {" ", "\u00A0", "\u202F", "'", "\u2019"};

bool take(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

size_t take_digits(std::string_view& text, std::string& plain) {
  const size_t count = std::ranges::find_if(text, [](char c) { return c < '0' || c > '9'; }) - text.begin();
  plain += text.substr(0, count);
  text.remove_prefix(count);
  return count;
}

std::optional<double> read_with(std::string_view text, std::string_view decimal_mark, std::string_view group_mark) {
  std::string plain;
  if (take(text, "-") || take(text, "\u2212")) {
    plain = "-";
  } else {
    take(text, "+");
  }
  const bool leads_with_zero = text.starts_with('0');
  const size_t first_digits = take_digits(text, plain);

  for (const std::string_view other : kGroupMarks)
    if (text.starts_with(other)) group_mark = other;
  const bool is_grouped = text.starts_with(group_mark);
  if (is_grouped && (first_digits == 0 || first_digits > kGroupDigits || leads_with_zero)) return std::nullopt;
  while (take(text, group_mark))
    if (take_digits(text, plain) != kGroupDigits) return std::nullopt;

  size_t decimals = 0;
  if (take(text, decimal_mark)) decimals = take_digits(text, plain += '.');
  if (first_digits + decimals == 0) return std::nullopt;
  if (!text.empty() && (is_grouped || (text[0] != 'e' && text[0] != 'E'))) return std::nullopt;
  plain += text;

  double number = 0;
  const auto [end, fault] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  return fault == std::errc() && end == plain.data() + plain.size() ? std::optional(number) : std::nullopt;
}

}  // namespace

Numeral read_numeral(std::string_view cell) {
  cell = trimmed(cell);
  if (cell.size() > kLongestNumeral) return {};
  const std::optional<double> with_point = read_with(cell, ".", ",");
  const bool has_mark = std::ranges::any_of(cell, [](char c) { return c == '.' || c == ','; });
  return {with_point, has_mark ? read_with(cell, ",", ".") : with_point};
}

std::optional<double> Numeral::value(DecimalMark mark) const {
  if (!with_point || !with_comma || with_point == with_comma) return with_point ? with_point : with_comma;
  const bool is_spelled_with_point = std::abs(*with_point) < std::abs(*with_comma);
  switch (mark) {
    case DecimalMark::Point: return with_point;
    case DecimalMark::Comma: return with_comma;
    case DecimalMark::LikelyPoint: return is_spelled_with_point ? with_point : std::nullopt;
    default: return std::nullopt;
  }
}

void ColumnTally::add(std::string_view cell) {
  if (cell.empty()) return;
  const Numeral numeral = read_numeral(cell);
  has_words |= !numeral.is_number();
  if (!numeral.is_number()) return;
  shows_point |= !numeral.with_comma;
  shows_comma |= !numeral.with_point;
  has_negatives |= *numeral.value(DecimalMark::Point) < 0;
  sum_with_point += *numeral.value(DecimalMark::Point);
  sum_with_comma += *numeral.value(DecimalMark::Comma);
}

DecimalMark ColumnTally::mark(DecimalMark otherwise) const {
  if (shows_point && shows_comma) return DecimalMark::Unclear;
  if (shows_point) return DecimalMark::Point;
  return shows_comma ? DecimalMark::Comma : otherwise;
}

DecimalMark sheet_mark(std::span<const ColumnTally> columns, bool has_semicolons) {
  ColumnTally all;
  for (const ColumnTally& column : columns) {
    all.shows_point |= column.shows_point && !column.has_words;
    all.shows_comma |= column.shows_comma && !column.has_words;
  }
  if (has_semicolons) return all.mark(DecimalMark::Unclear);
  // Here "1,2" may as well be a list, which must not make a thousand of another column's 1.234.
  return all.shows_comma ? DecimalMark::Unclear : all.mark(DecimalMark::LikelyPoint);
}

}  // namespace cotan::data

// Tries formulas from the simplest on. Each has a few free numbers and must meet dozens of samples, so that a wrong one
// does not fit by chance.
#include "formats/onnx/export/formulas.h"

#include <cmath>
#include <numeric>
#include <set>
#include <tuple>

namespace cotan::onnx {
namespace {

constexpr double kRealTolerance = 1e-6;  // a builder may have computed in f32
constexpr double kLargestTerm = 0x1p60;  // with its factor, so that sums of a few do not overflow
constexpr int64_t kLargestSlopeDivisor = 8;

/// Adds the term, unless it is constant or too large.
void add_term(std::string_view op_type, Axes parts, std::vector<Term>& terms) {
  Series values = *parts[0];
  for (const Series* part : std::span(parts).subspan(1)) {
    for (size_t i = 0; i < values.size(); ++i) {
      const int64_t size = (*part)[i];
      if (op_type == "Mul" && static_cast<double>(values[i]) * size > kLargestTerm) return;
      values[i] = op_type == "Mul" ? values[i] * size : values[i] + (op_type == "Add" ? size : -size);
    }
  }
  if (!is_constant(values)) terms.push_back({op_type, std::move(parts), std::move(values)});
}

/// Those of one, two or three axes. Three are a batch, a height and a width.
std::vector<Term> terms_of(const Axes& axes, int length) {
  std::vector<Term> terms;
  for (auto a = axes.begin(); a != axes.end(); ++a) {
    if (length == 1) add_term("Mul", {*a}, terms);
    for (auto b = a; length > 1 && b != axes.end(); ++b) {
      for (auto c = b; length == 3 && c != axes.end(); ++c) add_term("Mul", {*a, *b, *c}, terms);
      if (length == 2) add_term("Mul", {*a, *b}, terms);
      if (length != 2 || a == b) continue;
      add_term("Add", {*a, *b}, terms);
      add_term("Sub", {*a, *b}, terms);
    }
  }
  return terms;
}

/// Between the least and greatest term of the samples that `counts` picks. Nothing if those are equal.
template <class Counts>
std::optional<double> slope_of(const Series& series, const Series& term, Counts counts) {
  std::optional<size_t> low, high;
  for (size_t i = 0; i < series.size(); ++i) {
    if (!counts(series[i])) continue;
    if (!low || term[i] < term[*low]) low = i;
    if (!high || term[i] > term[*high]) high = i;
  }
  if (!low || term[*low] == term[*high]) return std::nullopt;
  return static_cast<double>(series[*high] - series[*low]) / static_cast<double>(term[*high] - term[*low]);
}

enum class Form { Line, Steps, Clamped };

/// Each sample confines the offset to an interval. Of what they leave, the middle is taken, so that further samples at
/// the formula's thresholds halve the doubt.
std::optional<Formula> fit_offset(const Series& series, const Term& term, int64_t factor, int64_t divisor, Form form) {
  const auto [least, most] = std::ranges::minmax(series);
  int64_t low = INT64_MIN, high = INT64_MAX;
  for (size_t i = 0; i < series.size(); ++i) {
    const double size = std::max(std::abs(1.0 * factor * term.values[i]), std::abs(1.0 * divisor * series[i]));
    if (size > kLargestTerm) return std::nullopt;
    const int64_t exact = divisor * series[i] - factor * term.values[i];
    if (form != Form::Clamped || series[i] > least) low = std::max(low, exact);
    if (form != Form::Clamped || series[i] < most)
      high = std::min(high, exact + (form == Form::Line ? 0 : divisor - 1));
    if (low > high) return std::nullopt;
  }
  Formula formula{term, factor, std::midpoint(low, high), divisor};
  for (size_t i = 0; i < series.size(); ++i) {
    const int64_t quotient = (factor * term.values[i] + formula.offset) / divisor;  // towards zero, as Div does
    if (quotient < least) formula.least = least;
    if (quotient > most) formula.most = most;
    if (std::clamp(quotient, least, most) != series[i]) return std::nullopt;
  }
  // Past the samples it would fall below zero, where Div rounds the other way.
  if (form != Form::Line && factor < 0 && divisor > 1 && !formula.least) return std::nullopt;
  return formula;
}

std::optional<Formula> fit_term(const Series& series, const Term& term, Form form) {
  const auto bounds = std::ranges::minmax(series);
  const auto counts = [&](int64_t value) {
    return form != Form::Clamped || (value > bounds.min && value < bounds.max);
  };
  if (form == Form::Steps && bounds.max - bounds.min < 2) return std::nullopt;  // one step shows no period
  std::vector<double> slopes;
  if (const std::optional<double> slope = slope_of(series, term.values, counts)) slopes.push_back(*slope);
  if (form == Form::Clamped) slopes.insert(slopes.end(), {1, -1});

  for (const double slope : slopes) {
    if (slope == 0) continue;
    // Steps blur the slope, so the divisors beside the nearest are tried too.
    std::vector<std::pair<int64_t, int64_t>> fractions;
    for (int64_t divisor = 1; divisor <= kLargestSlopeDivisor; ++divisor)
      fractions.emplace_back(std::llround(slope * divisor), divisor);
    for (const int64_t beside : {0, -1, 1})
      fractions.emplace_back(slope > 0 ? 1 : -1, std::llround(1 / std::abs(slope)) + beside);
    for (const auto& [factor, divisor] : fractions) {
      if (factor == 0 || divisor < 1 || std::gcd(factor, divisor) != 1) continue;
      if (std::optional<Formula> formula = fit_offset(series, term, factor, divisor, form)) return formula;
    }
  }
  return std::nullopt;
}

std::optional<Formula> fit_any(const Series& series, const std::vector<Term>& terms,
                               std::initializer_list<Form> forms) {
  for (const Form form : forms) {
    for (const Term& term : terms) {
      if (std::optional<Formula> formula = fit_term(series, term, form)) return formula;
    }
  }
  return std::nullopt;
}

/// Also a size that is rounded to a multiple of something.
std::optional<Formula> fit_scaled(const Series& series, const std::vector<Term>& terms) {
  if (std::optional<Formula> formula = fit_any(series, terms, {Form::Line, Form::Steps, Form::Clamped})) return formula;
  int64_t scale = 0;
  for (const int64_t value : series) scale = std::gcd(scale, value - series[0]);
  const auto [least, most] = std::ranges::minmax(series);
  for (const auto& [unit, shift] : {std::pair(scale, least), {-scale, most}}) {
    if (unit == 0 || unit == 1) continue;
    Series units;
    for (const int64_t value : series) units.push_back((value - shift) / unit);
    std::optional<Formula> formula = fit_any(units, terms, {Form::Steps, Form::Clamped});
    if (!formula) continue;
    std::tie(formula->scale, formula->shift) = std::pair(unit, shift);
    return formula;
  }
  return std::nullopt;
}

/// Nothing unless each is a whole number of units, as far as f32 can tell.
std::optional<Series> in_units(const std::vector<double>& series, double unit) {
  Series whole;
  for (const double value : series) {
    const double units = value / unit;
    const bool is_whole = std::abs(units - std::round(units)) <= kRealTolerance * std::abs(units);
    if (!is_whole || std::abs(units) > kLargestTerm) return std::nullopt;
    whole.push_back(std::llround(units));
  }
  return whole;
}

std::optional<RealFormula> fit_real_line(const std::vector<double>& series, const Term& term) {
  const Series& x = term.values;
  const auto [low, high] = std::ranges::minmax_element(x);
  const double at_low = series[low - x.begin()], at_high = series[high - x.begin()];
  const double steepness = (at_high - at_low) / static_cast<double>(*high - *low);
  for (const auto& [slope, offset] : {std::pair(at_high / *high, 0.0), {steepness, at_low - steepness * *low}}) {
    bool fits = offset == 0 || std::set(x.begin(), x.end()).size() > 2;
    for (size_t i = 0; fits && i < series.size(); ++i) {
      const double error = std::abs(slope * x[i] + offset - series[i]);
      fits = std::isfinite(error) && error <= kRealTolerance * std::max(std::abs(series[i]), std::abs(offset));
    }
    if (fits) return RealFormula{{term}, slope, offset};
  }
  return std::nullopt;
}

}  // namespace

std::vector<Threshold> Formula::thresholds() const {
  if (divisor == 1 && !least && !most) return {};
  Series quotients;
  for (const int64_t value : term.values) quotients.push_back((factor * value + offset) / divisor);
  const int64_t low = least.value_or(std::ranges::min(quotients)), high = most.value_or(std::ranges::max(quotients));
  // The first steps settle the offset and the divisor, and the last one an upper bound.
  std::vector<Threshold> found;
  for (const int64_t quotient : {low, low + 1, low + 2, most ? high : low}) {
    if (quotient <= high) found.push_back({term.values, (quotient * divisor - offset) / factor});
  }
  return found;
}

std::optional<Formula> fit_formula(const Series& series, const Axes& axes) {
  std::vector<Term> short_terms;
  for (const int length : {1, 2, 3}) {
    const std::vector<Term> terms = terms_of(axes, length);
    if (std::optional<Formula> formula = fit_any(series, terms, {Form::Line})) return formula;
    if (length < 3) short_terms.insert(short_terms.end(), terms.begin(), terms.end());
  }
  if (std::optional<Formula> formula = fit_scaled(series, short_terms)) return formula;

  // What is left of an axis, or is added to it, as by a remainder or by padding.
  for (const Series* added : axes) {
    for (const int64_t sign : {1, -1}) {
      Series rest = series;
      for (size_t i = 0; i < rest.size(); ++i) rest[i] -= sign * (*added)[i];
      std::optional<Formula> formula = fit_scaled(rest, short_terms);
      if (!formula) continue;
      std::tie(formula->sign, formula->added) = std::pair(sign, added);
      return formula;
    }
  }
  return std::nullopt;
}

std::optional<RealFormula> fit_real_formula(const std::vector<double>& series, const Axes& axes) {
  if (!std::ranges::all_of(series, [](double value) { return std::isfinite(value); })) return std::nullopt;
  double least = HUGE_VAL;
  for (const double value : series) least = value == 0 ? least : std::min(least, std::abs(value));
  const std::set<double> distinct(series.begin(), series.end());
  const double gap = distinct.size() > 1 ? *std::next(distinct.begin()) - *distinct.begin() : least;
  // The gap is a difference, and so less exact than the part of the least value that it stands for.
  for (const double unit : {1.0, least, least / std::max(std::round(least / gap), 1.0)}) {
    const std::optional<Series> whole = in_units(series, unit);
    if (std::optional<Formula> formula = whole ? fit_formula(*whole, axes) : std::nullopt)
      return RealFormula{*formula, unit};
  }
  for (const int length : {1, 2, 3}) {
    for (const Term& term : terms_of(axes, length)) {
      if (std::optional<RealFormula> line = fit_real_line(series, term)) return line;
    }
  }
  return std::nullopt;
}

}  // namespace cotan::onnx

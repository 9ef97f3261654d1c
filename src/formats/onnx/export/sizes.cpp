// Fits formulas to the numbers that depend on dynamic axes.
#include "formats/onnx/export/sizes.h"

#include <cmath>
#include <set>

#include "ir/fail.h"

namespace cotan::onnx {
namespace {

constexpr double kRealTolerance = 1e-6;  // constants may have been folded in f32
constexpr double kIntegerTolerance = 1e-12;
constexpr size_t kMaxFactors = 3;  // batch, height and width

[[noreturn]] void fail_to_fit() {
  fail(ErrorKind::Unsupported,
       "it has a number that depends on a dynamic axis in a way that cannot be written; fix the sizes first, with "
       "`graph(feeds)` or --shape");
}

}  // namespace

/// Sizes joined by one op.
struct Sizes::Term {
  std::string op_type;
  std::vector<const Series*> parts;

  double at(size_t sample) const {
    double value = (*parts[0])[sample];
    for (const Series* part : std::span(parts).subspan(1)) {
      const double size = (*part)[sample];
      value = op_type == "Mul" ? value * size : op_type == "Add" ? value + size : value - size;
    }
    return value;
  }
};

struct Sizes::Line {
  Term term;
  double slope = 0, offset = 0;

  /// Whether the series lies on a line through the term, which is then this one.
  bool passes_through(const std::vector<double>& series, bool has_offset, bool is_integer) {
    std::set<double> distinct;
    for (size_t i = 0; i < series.size(); ++i) distinct.insert(term.at(i));
    if (distinct.size() < (has_offset ? 3 : 2) || (has_offset && term.at(0) == term.at(1))) return false;
    slope = has_offset ? (series[1] - series[0]) / (term.at(1) - term.at(0)) : series[0] / term.at(0);
    offset = has_offset ? series[0] - slope * term.at(0) : 0;
    for (size_t i = 0; i < series.size(); ++i) {
      const double error = std::abs(slope * term.at(i) + offset - series[i]);
      if (!(error <= (is_integer ? kIntegerTolerance : kRealTolerance) * std::abs(series[i]))) return false;
    }
    const auto is_whole = [](double value) { return std::abs(value - std::round(value)) < kRealTolerance; };
    return !is_integer || (is_whole(offset) && is_whole(std::abs(slope) < 1 ? 1 / slope : slope));
  }
};

Series series_of(const Shapes& shapes, int64_t axis) {
  Series series;
  for (const Shape& shape : shapes) series.push_back(shape[axis]);
  return series;
}

void Sizes::offer(const std::string& tensor, const Shapes& shapes) {
  for (int64_t axis = 0; axis < shapes[0].rank(); ++axis) {
    if (const Series series = series_of(shapes, axis); !is_constant(series)) axes_[series] = {tensor, axis};
  }
}

std::optional<Sizes::Line> Sizes::fit(const std::vector<double>& series, bool is_integer) const {
  std::vector<Term> shorter = {{"Mul"}};
  for (size_t length = 1; length <= kMaxFactors; ++length) {
    std::vector<Term> products, terms;
    for (const Term& start : shorter) {
      for (const auto& [sizes, axis] : axes_) {
        if (!start.parts.empty() && sizes < *start.parts.back()) continue;
        products.emplace_back(start).parts.push_back(&sizes);
        terms.push_back(products.back());
        if (length == 2) terms.insert(terms.end(), {{"Add", products.back().parts}, {"Sub", products.back().parts}});
      }
    }
    for (const bool has_offset : {false, true}) {
      for (const Term& term : terms) {
        if (Line line{term}; line.passes_through(series, has_offset, is_integer)) return line;
      }
    }
    shorter = std::move(products);
  }
  return std::nullopt;
}

std::string Sizes::write(const Term& term) {
  std::string result;
  for (const Series* part : term.parts) {
    const Axis& axis = axes_.at(*part);
    std::string& size = written_[{axis.tensor, axis.index}];
    if (size.empty()) size = out_.add("Gather", {out_.add("Shape", {axis.tensor}), out_.integers({axis.index})});
    result = result.empty() ? size : out_.add(term.op_type, {result, size});
  }
  return result;
}

std::string Sizes::write(const Series& series) {
  if (is_constant(series)) return out_.integers({series[0]});
  if (axes_.contains(series)) return write(Term{"Mul", {&series}});
  const std::optional<Line> line = fit({series.begin(), series.end()}, true);
  if (!line) fail_to_fit();
  std::string result = write(line->term);
  const bool divides = std::abs(line->slope) < 1;
  if (const int64_t factor = std::llround(divides ? 1 / line->slope : line->slope); factor != 1) {
    result = out_.add(divides ? "Div" : "Mul", {result, out_.integers({factor})});
  }
  const int64_t offset = std::llround(line->offset);
  return offset == 0 ? result : out_.add("Add", {result, out_.integers({offset})});
}

std::string Sizes::integers(const std::vector<Series>& entries) {
  if (std::all_of(entries.begin(), entries.end(), is_constant<int64_t>)) {
    Ints values;
    for (const Series& entry : entries) values.push_back(entry[0]);
    return out_.integers(values);
  }
  Strings parts;
  for (const Series& entry : entries) parts.push_back(write(entry));
  return parts.size() == 1 ? parts[0] : out_.add("Concat", parts, {integer_attribute("axis", 0)});
}

std::string Sizes::shape(const Shapes& shapes) {
  std::vector<Series> entries;
  for (int64_t axis = 0; axis < shapes[0].rank(); ++axis) entries.push_back(series_of(shapes, axis));
  return integers(entries);
}

std::string Sizes::integer(const Series& series) {
  if (is_constant(series)) return out_.scalar(series[0], DType::I64);
  return out_.add("Gather", {write(series), out_.scalar(0, DType::I64)});
}

std::string Sizes::real(const std::vector<double>& series, DType dtype) {
  const DType working = dtype == DType::F64 ? dtype : DType::F32;
  for (const double power : {1.0, -1.0, 2.0, -2.0}) {
    if (std::abs(power) == 2 && series[0] < 0) break;
    std::vector<double> raised;
    for (const double value : series) raised.push_back(std::pow(value, power));
    const std::optional<Line> line = fit(raised, false);
    if (!line) continue;
    std::string result = out_.cast(out_.add("Gather", {write(line->term), out_.scalar(0, DType::I64)}), working);
    if (line->slope != 1) result = out_.add("Mul", {result, out_.scalar(line->slope, working)});
    if (line->offset != 0) result = out_.add("Add", {result, out_.scalar(line->offset, working)});
    if (std::abs(power) == 2) result = out_.add("Sqrt", {result});
    if (power < 0) result = out_.add("Reciprocal", {result});
    return dtype == working ? result : out_.cast(result, dtype);
  }
  fail_to_fit();
}

}  // namespace cotan::onnx

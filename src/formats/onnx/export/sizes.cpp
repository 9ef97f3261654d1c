// Spells the formulas for numbers that depend on dynamic axes.
#include "formats/onnx/export/sizes.h"

#include <cmath>
#include <utility>

#include "formats/onnx/export/samples.h"

namespace cotan::onnx {
namespace {

[[noreturn]] void fail_to_fit() {
  fail_for_dynamic_axes("it has a number that depends on a dynamic axis in a way that cannot be written");
}

}  // namespace

Series series_of(const Shapes& shapes, int64_t axis) {
  Series series;
  series.reserve(shapes.size());
  for (const Shape& shape : shapes) series.push_back(shape[axis]);
  return series;
}

void Sizes::offer(const std::string& tensor, const Shapes& shapes) {
  for (int64_t axis = 0; axis < shapes[0].rank(); ++axis) {
    if (const Series series = series_of(shapes, axis); !is_constant(series)) axes_[series] = {tensor, axis};
  }
}

void Sizes::mention(const Shapes& shapes) {
  for (int64_t axis = 0; axis < shapes[0].rank(); ++axis) {
    if (Series series = series_of(shapes, axis); !is_constant(series)) mentioned_.insert(std::move(series));
  }
}

void Sizes::go_back_to(const Sizes& earlier) {
  axes_ = earlier.axes_;
  learnt_.clear();  // their formulas point into the axes
  fitted_ = earlier.fitted_;
  read_ = earlier.read_;
}

Axes Sizes::known_axes() const {
  Axes known;
  for (const auto& [series, axis] : axes_) known.push_back(&series);
  for (const auto& [series, formula] : learnt_) {
    if (!axes_.contains(series)) known.push_back(&series);
  }
  return known;
}

bool Sizes::learn_mentioned() {
  const size_t before = learnt_.size();
  for (const Series& series : mentioned_) {
    if (axes_.contains(series) || learnt_.contains(series)) continue;
    if (std::optional<Formula> formula = fit_formula(series, known_axes()))
      learnt_.emplace(series, std::move(*formula));
  }
  return learnt_.size() > before;
}

std::string Sizes::size_of(const std::string& tensor, int64_t axis) {
  std::string& size = read_[{tensor, axis}];
  if (size.empty()) size = out_.add("Gather", {out_.add("Shape", {tensor}), out_.integers({axis})});
  return size;
}

std::string Sizes::write(const Term& term) {
  std::string result;
  for (const Series* part : term.parts) {
    const std::string size = write(*part);
    result = result.empty() ? size : out_.add(std::string(term.op_type), {result, size});
  }
  return result;
}

std::string Sizes::write(const Formula& formula) {
  std::ranges::move(formula.thresholds(), std::back_inserter(assumptions_.thresholds));
  std::string result = write(formula.term);
  const auto apply = [&](const char* op_type, int64_t number, int64_t neutral) {
    if (number != neutral) result = out_.add(op_type, {result, out_.integers({number})});
  };
  const auto bound = [&](const char* op_type, const char* is_past, std::optional<int64_t> number) {
    if (!number) return;
    const std::string limit = out_.integers({*number});
    // Before opset 12, Min and Max take no integers.
    result = out_.opset() >= 12 ? out_.add(op_type, {result, limit})
                                : out_.add("Where", {out_.add(is_past, {result, limit}), limit, result});
  };
  apply("Mul", formula.factor, 1);
  apply("Add", formula.offset, 0);
  apply("Div", formula.divisor, 1);
  bound("Max", "Less", formula.least);
  bound("Min", "Greater", formula.most);
  apply("Mul", formula.scale, 1);
  apply("Add", formula.shift, 0);
  return formula.added ? out_.add(formula.sign > 0 ? "Add" : "Sub", {result, write(*formula.added)}) : result;
}

std::string Sizes::write(const Series& series) {
  if (is_constant(series)) return out_.integers({series[0]});
  if (const auto axis = axes_.find(series); axis != axes_.end())
    return size_of(axis->second.tensor, axis->second.index);
  if (const auto earlier = fitted_.find(series); earlier != fitted_.end()) return earlier->second;
  while (!learnt_.contains(series)) {
    if (const std::optional<Formula> formula = fit_formula(series, known_axes()))
      return fitted_[series] = write(*formula);
    if (!learn_mentioned()) fail_to_fit();
  }
  return fitted_[series] = write(learnt_.at(series));
}

std::string Sizes::integers(const std::vector<Series>& entries) {
  assumptions_.has_sizes = true;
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
  assumptions_.has_sizes = true;
  if (is_constant(series)) return out_.scalar(series[0], DType::I64);
  return out_.add("Gather", {write(series), out_.scalar(0, DType::I64)});
}

std::optional<std::string> Sizes::try_real(const std::vector<double>& series, DType dtype) {
  for (const double power : {1.0, -1.0, 2.0, -2.0}) {
    if (std::abs(power) == 2 && std::ranges::min(series) < 0) break;
    std::vector<double> raised;
    for (const double value : series) raised.push_back(std::pow(value, power));
    const std::optional<RealFormula> line = fit_real_formula(raised, known_axes());
    if (!line) continue;
    std::string result = out_.cast(out_.add("Gather", {write(line->whole), out_.scalar(0, DType::I64)}), dtype);
    if (line->slope != 1) result = out_.add("Mul", {result, out_.scalar(line->slope, dtype)});
    if (line->offset != 0) result = out_.add("Add", {result, out_.scalar(line->offset, dtype)});
    if (std::abs(power) == 2) result = out_.add("Sqrt", {result});
    return power < 0 ? out_.add("Reciprocal", {result}) : result;
  }
  return std::nullopt;
}

std::string Sizes::real(const std::vector<double>& series, DType dtype) {
  const DType working = dtype == DType::F64 ? dtype : DType::F32;
  do {
    if (const std::optional<std::string> result = try_real(series, working))
      return dtype == working ? *result : out_.cast(*result, dtype);
  } while (learn_mentioned());
  fail_to_fit();
}

}  // namespace cotan::onnx

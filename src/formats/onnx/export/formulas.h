// Finding the arithmetic on sizes that gives a number in every sample.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

#include "cotan/shape.h"

namespace cotan::onnx {

/// One number, as it is in each sample.
using Series = Ints;
using Axes = std::vector<const Series*>;

template <class T>
bool is_constant(const std::vector<T>& series) {
  return std::adjacent_find(series.begin(), series.end(), std::not_equal_to<>()) == series.end();
}

/// Sizes joined by one op.
struct Term {
  std::string_view op_type;  ///< Mul, Add or Sub.
  Axes parts;
  Series values;
};

/// A value of a term, around which a formula bends or steps. The samples may not show just where it does.
struct Threshold {
  Series term;
  int64_t value;
};

/// clamp((factor * term + offset) / divisor, least, most) * scale + shift + sign * added. That covers what slices,
/// strides and padding do to a size.
struct Formula {
  Term term;
  int64_t factor = 1, offset = 0, divisor = 1;
  std::optional<int64_t> least, most;
  int64_t scale = 1, shift = 0, sign = 0;
  const Series* added = nullptr;

  std::vector<Threshold> thresholds() const;
};
/// The simplest that gives the whole series.
std::optional<Formula> fit_formula(const Series& series, const Axes& axes);

/// slope * whole + offset.
struct RealFormula {
  Formula whole;
  double slope = 1, offset = 0;
};
std::optional<RealFormula> fit_real_formula(const std::vector<double>& series, const Axes& axes);

}  // namespace cotan::onnx

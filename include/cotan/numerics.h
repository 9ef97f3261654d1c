// Functions for scientific models, named and ordered as in NumPy and JAX. Each is built from the ops of ops.h, so every
// device has it. They are right to a few units in the last place, and f16 and bf16 are computed in f32.
#pragma once

#include "cotan/ops.h"

namespace COTAN_PUBLIC cotan {

Value asin(const Value& x);
Value acos(const Value& x);
Value sinh(const Value& x);
Value cosh(const Value& x);
Value asinh(const Value& x);
Value acosh(const Value& x);
Value atanh(const Value& x);

/// The angle of the point (x, y), from -pi to pi. Its derivatives at the origin are 0.
Value atan2(const Value& y, const Operand& x);
Value atan2(Scalar y, const Value& x);

/// log |gamma(x)|. Below 0, the error near a root is a few roundings of 1, and not of the result.
Value lgamma(const Value& x);

struct LogSumExpOptions {
  Value b;  ///< Weights for the exponentials.
  bool keep_dims = false;
};
/// log(sum(exp(a))), over everything or over `axes`. A row of minus infinities has a gradient of zeros.
Value logsumexp(const Value& a);
Value logsumexp(const Value& a, const Ints& axes, const LogSumExpOptions& options = {});

/// Sums of products, as in "ij,jk->ik" or "...ii". It multiplies pairs of operands, in the order that takes least work.
Value einsum(std::string_view subscripts, const Values& operands);
template <std::same_as<Value>... Rest>
auto einsum(std::string_view subscripts, const Value& first, const Rest&... rest) {
  return einsum(subscripts, Values{first, rest...});
}

struct TopKOptions {
  int64_t axis = -1;
  bool largest = true;
};
struct TopK {
  Value values;
  Value indices;  ///< i64.
};
/// The `k` largest, from the largest down. NaN is largest of all, and of equals the first comes first.
TopK top_k(const Value& x, int64_t k, TopKOptions options = {});

enum class SearchSide { Left, Right };
struct SearchOptions {
  SearchSide side = SearchSide::Left;  ///< Of the elements that equal it.
  Value sorter;                        ///< The positions that sort `a`, if it is not sorted.
};
/// The i64 place that each of `v` would take in the vector `a`, which is in the order of `sort`.
Value searchsorted(const Value& a, const Operand& v, const SearchOptions& options = {});

struct InterpOptions {
  std::optional<Operand> left, right;  ///< The results beyond the ends. By default, the first and the last of `fp`.
  std::optional<double> period;        ///< With this there are no ends, and `xp` may be in any order.
};
/// The lines that join the points (xp, fp), at `x`. `xp` must not fall. A point has the slope of the line that follows.
Value interp(const Operand& x, const Value& xp, const Value& fp, const InterpOptions& options = {});

}  // namespace cotan

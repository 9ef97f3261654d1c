// The array ops. Each appends to its operands' graph, infers the result's shape, and throws at once on a mistake.
// Broadcasting is NumPy's, operands' types must match, and negative axes and indices count from the end.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// A `Value`, or a C++ number that takes the type of the `Value` beside it.
struct Operand {
  Operand(Value tensor) : value(std::move(tensor)) { value.node(); }  // throws if it is null
  Operand(Scalar number) : scalar(number) {}
  template <Number T>
  Operand(T number) : scalar(number) {}
  Value value;
  Scalar scalar;
};

Value full_like(const Value& x, Scalar value);
/// Floats become integers by truncating and saturating, with 0 for NaN. Integers wrap. Nonzero is true.
Value cast(const Value& x, DType dtype);
/// `x`, with no derivative.
Value stop_gradient(const Value& x);

// Functions of one element. The derivatives of abs and sqrt at 0 are 0.

Value neg(const Value& x);
Value abs(const Value& x);
Value sign(const Value& x);
Value exp(const Value& x);
Value expm1(const Value& x);
Value log(const Value& x);
Value log1p(const Value& x);
Value sqrt(const Value& x);
Value rsqrt(const Value& x);
Value reciprocal(const Value& x);
Value sin(const Value& x);
Value cos(const Value& x);
Value tan(const Value& x);
Value atan(const Value& x);
Value tanh(const Value& x);
Value sigmoid(const Value& x);
Value erf(const Value& x);
Value floor(const Value& x);
Value ceil(const Value& x);
Value round(const Value& x);  ///< Halves go to the even neighbour.
Value is_nan(const Value& x);
Value is_finite(const Value& x);

// Functions of two elements. Integer arithmetic wraps; integer division truncates, and gives 0 for a divisor of 0.

Value operator-(const Value& x);
Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
Value operator/(const Operand& a, const Operand& b);
Value fmod(const Operand& a, const Operand& b);       ///< With the sign of `a`.
Value remainder(const Operand& a, const Operand& b);  ///< With the sign of `b`.
Value pow(const Operand& a, const Operand& b);
Value maximum(const Operand& a, const Operand& b);  ///< NaN is passed on, and a tie shares the gradient.
Value minimum(const Operand& a, const Operand& b);

// Logical on bool, bitwise on integers. A shift by the type's width or more moves every bit out.

Value operator~(const Value& x);
Value operator&(const Operand& a, const Operand& b);
Value operator|(const Operand& a, const Operand& b);
Value operator^(const Operand& a, const Operand& b);
Value operator<<(const Value& a, const Operand& b);
Value operator>>(const Value& a, const Operand& b);

// Comparisons give bool.

Value equal(const Operand& a, const Operand& b);
Value not_equal(const Operand& a, const Operand& b);
Value operator<(const Operand& a, const Operand& b);
Value operator<=(const Operand& a, const Operand& b);
Value operator>(const Operand& a, const Operand& b);
Value operator>=(const Operand& a, const Operand& b);
/// Two C++ numbers give a bare value, as `Graph::constant` does.
Value where(const Value& condition, const Operand& if_true, const Operand& if_false);

// Reductions: over everything, or over the listed axes. Max and min pass NaN on, and share the gradient among ties.

struct ReduceOptions {
  bool keep_dims = false;
};
Value sum(const Value& x);
Value sum(const Value& x, const Ints& axes, ReduceOptions options = {});
Value mean(const Value& x);
Value mean(const Value& x, const Ints& axes, ReduceOptions options = {});
Value prod(const Value& x);
Value prod(const Value& x, const Ints& axes, ReduceOptions options = {});
Value reduce_max(const Value& x);
Value reduce_max(const Value& x, const Ints& axes, ReduceOptions options = {});
Value reduce_min(const Value& x);
Value reduce_min(const Value& x, const Ints& axes, ReduceOptions options = {});
/// The i64 position of the first maximum, or of the first NaN.
Value argmax(const Value& x, int64_t axis = -1, ReduceOptions options = {});
Value argmin(const Value& x, int64_t axis = -1, ReduceOptions options = {});
Value cumsum(const Value& x, int64_t axis = -1);

struct SortOptions {
  int64_t axis = -1;
  bool descending = false;
};
/// Stable, with NaN as the largest value.
Value argsort(const Value& x, SortOptions options = {});
Value sort(const Value& x, SortOptions options = {});

// Shapes.

/// One size may be -1.
Value reshape(const Value& x, const Ints& sizes);
Value reshape_like(const Value& x, const Value& like);
/// Merges the axes from `first_axis` on.
Value flatten(const Value& x, int64_t first_axis = 0);
Value squeeze(const Value& x, const Ints& axes);
/// `axes` are positions in the result.
Value unsqueeze(const Value& x, const Ints& axes);
/// Axis i of the result is axis `order[i]` of `x`.
Value transpose(const Value& x, const Ints& order);
/// Swaps the last two axes.
Value transpose(const Value& x);
Value move_axis(const Value& x, int64_t from, int64_t to);
Value broadcast_to(const Value& x, const Shape& shape);
Value reverse(const Value& x, const Ints& axes);

/// Python's `start:stop:step`, with its clamping.
struct Range {
  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  int64_t step = 1;
};
Value slice(const Value& x, int64_t axis, const Range& range);
Value concat(const Values& parts, int64_t axis = 0);
Value stack(const Values& parts, int64_t axis = 0);
/// `sizes` must add up to the axis.
Values split(const Value& x, const Ints& sizes, int64_t axis = 0);
Value tile(const Value& x, const Ints& repeats);

enum class PadMode { Constant, Edge, Reflect, Wrap };
struct PadOptions {
  PadMode mode = PadMode::Constant;
  Scalar value = 0;
};
/// `before` and `after` have an entry for each axis. A negative one crops.
Value pad(const Value& x, const Ints& before, const Ints& after, const PadOptions& options = {});

// Indexing. Indices are of any integer type. One out of range is an error when the graph runs.

/// Replaces `axis` by the axes of `indices`, as an embedding lookup does.
Value gather(const Value& x, const Value& indices, int64_t axis = 0);
/// `indices` has the rank of `x`, and broadcasts against it on the other axes.
Value gather_along(const Value& x, const Value& indices, int64_t axis);

/// With `Replace`, the last of several updates to one place wins.
enum class ScatterMode { Replace, Add, Mul, Max, Min };
/// `x`, with `updates` combined into the places that `gather_along` would read.
Value scatter_along(const Value& x, const Value& indices, const Value& updates, int64_t axis,
                    ScatterMode mode = ScatterMode::Replace);
/// Adds a last axis. An index outside [0, classes) gives zeros.
Value one_hot(const Value& indices, int64_t classes, DType dtype = DType::F32);

/// NumPy's matmul.
Value matmul(const Value& a, const Value& b);

// Random numbers are a pure function of a key, u32[2], and the element's position, and the same on every device.

/// A key that is independent of `key` and of those for other values of `data`, an integer scalar.
Value fold_in(const Value& key, const Operand& data);
Value random_bits(const Value& key, const Shape& shape);                               ///< u32.
Value random_uniform(const Value& key, const Shape& shape, DType dtype = DType::F32);  ///< In [0, 1).
Value random_normal(const Value& key, const Shape& shape, DType dtype = DType::F32);

}  // namespace cotan

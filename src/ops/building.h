// Small builders that rules, passes and importers share.
#pragma once

#include "ops/op.h"

namespace cotan {

/// The shape that both broadcast to.
Shape broadcast_shapes(const Shape& a, const Shape& b, const Check& check);
/// Call before a builder tabulates something for each place along an axis, since a model may make that any length.
void check_table(std::string_view op, double entries);
/// 0, 1, ... count - 1.
Ints all_axes(int64_t count);
Ints inverse_order(const Ints& order);

Value reshape_to(const Value& x, const Shape& shape);
/// Adds axes of size 1 in front.
Value with_rank(const Value& x, int rank);
/// Undoes a broadcast from `shape`, by summing.
Value sum_to(const Value& x, const Shape& shape);
/// Gives a vector the rank `rank`, with its size on `axis`.
Value along_axis(const Value& vector, int64_t axis, int rank);
Value zeros(Graph& graph, const TensorType& type);
/// The sum of two values, of which either or both may be null for zero.
Value add_optional(const Value& a, const Value& b);

/// Integers as the i32 or i64 that `Gather` and `Scatter` take.
Value as_indices(const Value& indices, const Check& check);

/// The type that sums and statistics of such data are kept in.
DType accumulator_type(DType dtype);
/// `x` in its accumulator type.
Value widen(const Value& x);

/// The value of every element, if `x` is a `Fill` or a view of one.
std::optional<Scalar> fill_value(const Value& x);

/// Output position i along `axis` is the sum over t of weights[i][t] * x[indices[i][t]]. Both are flat, [size, taps].
/// Without weights there is one tap, which is copied.
Value resample(const Value& x, int64_t axis, const Ints& indices, const std::vector<double>& weights, int64_t taps);

}  // namespace cotan

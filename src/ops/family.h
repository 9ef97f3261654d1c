// What the op families share: their rows, common rules, and the tools of plain evaluation.
#pragma once

#include "ir/elements.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {

using Ops = std::vector<Op>;
using Mapped = std::vector<bool>;

Ops activation_ops();
Ops attention_ops();
Ops binary_ops();
Ops cached_attention_ops();
Ops channel_norm_ops();
Ops convolution_ops();
Ops factorization_ops();
Ops fourier_ops();
Ops indexing_ops();
Ops integer_ops();
Ops joining_ops();
Ops linear_cross_entropy_ops();
Ops loop_ops();
Ops marker_ops();
Ops matmul_ops();
Ops pooling_ops();
Ops quantized_ops();
Ops random_ops();
Ops recurrent_ops();
Ops reduction_ops();
Ops rotary_ops();
Ops row_norm_ops();
Ops sampling_ops();
Ops softmax_ops();
Ops solving_ops();
Ops source_ops();
Ops suppression_ops();
Ops tree_ops();
Ops unary_ops();
Ops view_ops();

// Shape rules.

/// Float operands of one type, which is also the result's.
Types infer_same_floats(const Node& node, const Types& operands, const Check& check);
/// The result type that the node states, for ops where that is an attribute.
const TensorType& stated_type(const Node& node, const Check& check);
void check_count(const Types& operands, size_t count, const Check& check);
/// Checks that `type` has the rank of `shape`, with each size equal or 1.
void check_broadcasts(const TensorType& type, const Shape& shape, std::string_view role, const Check& check);

// Derivative rules.

/// The same op on other operands of the same types.
Value reapply(const Application& op, Values operands);
Value zero_jvp(const Application& op, const Values& tangents);
/// For an op that is linear in all its float operands together.
Value linear_jvp(const Application& op, const Values& tangents);
/// For an op that is linear in each of its two operands.
Value bilinear_jvp(const Application& op, const Values& tangents);

// Batching rules.

/// `shape` with `size` in front.
Shape batched(const Shape& shape, int64_t size);
/// `x` with the new first axis, broadcast if it has none yet.
Value with_batch(const Value& x, bool is_mapped, int64_t size);
/// For an op that takes any leading axes.
Values batch_leading(const Application& op, const Mapped& mapped, int64_t size);
/// For an op whose first `sample_operands` operands, and all results, have an axis of samples in front: the new axis is
/// merged into that. Gives nothing if one of the other operands is mapped.
Values batch_into_samples(const Application& op, const Mapped& mapped, int64_t size, size_t sample_operands);
/// Makes `axis` and the next one a single axis.
Value merge_axes(const Value& x, int64_t axis);
/// Makes `axis` two, of sizes `outer` and `inner`.
Value split_axis(const Value& x, int64_t axis, int64_t outer, int64_t inner);

// Plain evaluation.

/// Calls `body` with a zero of the type that `dtype` is computed in: double, int64_t or uint64_t.
template <class Body>
Tensor in_wide_type(DType dtype, Body body) {
  if (is_float(dtype)) return body(double{});
  return is_signed_integer(dtype) ? body(int64_t{}) : body(uint64_t{});
}

/// Rounds or wraps wide results to their type.
template <class T>
Tensor store(const std::vector<T>& values, const TensorType& type) {
  Tensor tensor = Tensor::empty(type.shape, type.dtype);
  convert(values.data(), dtype_of<T>(), tensor.mutable_raw(), type.dtype, tensor.element_count());
  return tensor;
}

/// The elements of `x` at `offsets`.
Tensor take(const Tensor& x, const Ints& offsets, const Shape& shape);
/// Writes the elements of `values` to `target` at `offsets`.
void put(const Tensor& target, const Ints& offsets, const Tensor& values);
Tensor transposed(const Tensor& x, const Ints& order);

/// Arithmetic as the ops define it: integers wrap, and NaN is passed on.
namespace plain {

template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

inline constexpr auto kAdd = []<class T>(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); };
inline constexpr auto kSub = []<class T>(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); };
inline constexpr auto kMul = []<class T>(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); };
inline constexpr auto kIsNan = [](auto a) { return a != a; };  // NOLINT(misc-redundant-expression)
/// Whether `a` displaces `best` in a search for the first maximum.
inline constexpr auto kIsAbove = []<class T>(T a, T best) { return a > best || (kIsNan(a) && !kIsNan(best)); };
inline constexpr auto kIsBelow = []<class T>(T a, T best) { return a < best || (kIsNan(a) && !kIsNan(best)); };
inline constexpr auto kMax = []<class T>(T a, T b) { return kIsAbove(b, a) ? b : a; };
inline constexpr auto kMin = []<class T>(T a, T b) { return kIsBelow(b, a) ? b : a; };

}  // namespace plain

}  // namespace cotan

// Primitives where MLX has another rule, or none. What each rewrite adds stays where the two agree.
#include "backends/mlx/rewrites.h"
#include "ir/elements.h"
#include "ops/building.h"
#include "ops/reductions.h"

namespace cotan::mlx {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};
constexpr int64_t kMostProducts = 1 << 24;  // that an integer matmul holds at once

/// The same integers, unsigned. A negative one wraps.
Value as_unsigned(const Value& x) {
  constexpr int kDistance = static_cast<int>(DType::U8) - static_cast<int>(DType::I8);
  return is_signed_integer(x.dtype()) ? cast(x, static_cast<DType>(static_cast<int>(x.dtype()) + kDistance)) : x;
}

/// Bool as a number, and 16-bit floats in f32.
Value widened(const Value& x) { return x.dtype() == DType::Bool ? cast(x, DType::I32) : widen(x); }

Value again(const Application& op, const Value& x) { return emit(op.node.kind, {x}, op.node.attributes); }

/// MLX rounds a quotient down, gives a remainder the divisor's sign, and traps on 0. On magnitudes none of that shows.
Value fit_division(const Application& op) {
  const Value &a = op[0], &b = op[1];
  const bool is_quotient = op.node.kind == OpKind::Div;
  const Value is_negative = is_quotient ? (a < 0) ^ (b < 0) : a < 0;
  const Value divisor = is_float(b.dtype()) ? abs(b) : maximum(as_unsigned(abs(b)), 1);
  const Value magnitude = cast(emit(op.node.kind, {as_unsigned(abs(a)), divisor}), a.dtype());
  const Value result = where(is_negative, -magnitude, magnitude);
  return is_float(b.dtype()) ? result : where(equal(b, 0), 0, result);
}

/// A negative power is a fraction, and so 0, unless the base is 1 or -1.
Value fit_integer_power(const Value& base, const Value& exponent) {
  const Value power = pow(base, where(exponent < 0, exponent & 1, exponent));
  return where((exponent < 0) & not_equal(abs(base), 1), 0, power);
}

Values fit_shift(const Application& op) {
  const uint64_t width = 8 * size_of(op.type().dtype);
  if (const auto count = fill_value(op[1]); count && count->as<uint64_t>() < width) return {};
  const Value is_within = as_unsigned(op[1]) < width;
  const Value shifted = emit(op.node.kind, {op[0], where(is_within, op[1], width - 1)});
  const bool keeps_sign = op.node.kind == OpKind::ShiftRight && is_signed_integer(op.type().dtype);
  return {keeps_sign ? shifted : where(is_within, shifted, 0)};
}

Value saturate(const Value& given, DType dtype) {
  const Scalar lowest = reduction_identity(OpKind::ReduceMax, dtype);
  const Scalar highest = reduction_identity(OpKind::ReduceMin, dtype);
  const Value x = widen(given), is_above = x >= highest.as<float>(), is_below = x <= lowest.as<float>();
  const Value within = cast(where(is_above | is_below | is_nan(x), 0, x), dtype);
  return where(is_above, highest, where(is_below, lowest, within));
}

Value fit_arg_reduction(const Application& op) {
  Value best = again(op, op[0].dtype() == DType::Bool ? widened(op[0]) : op[0]);
  if (!is_float(op[0].dtype())) return best;
  const int64_t axis = op.attributes<AxisAttributes>().axis;
  const Value nans = is_nan(op[0]);
  return where(reduce_max(nans, {axis}, kKeep), argmax(widened(nans), axis, kKeep), best);
}

/// MLX sorts upwards only. Reversing before and after keeps equal elements in their order.
Value fit_sort(const Application& op) {
  const auto [axis, descending] = op.attributes<SortAttributes>();
  const Value x = widened(op[0]);
  if (!descending) return argsort(x, {axis});
  return x.shape()[axis] - 1 - reverse(argsort(reverse(x, {axis}), {axis}), {axis});
}

/// MLX multiplies only matrices of floats.
Value fit_integer_matmul(const Application& op) {
  const Shape& shape = op.type().shape;
  const int64_t depth = op[0].shape()[-1], step = std::max<int64_t>(kMostProducts / shape.element_count(), 1);
  const Value a = reshape(op[0], {-1, shape[-2], depth, 1}), b = reshape(op[1], {-1, 1, depth, shape[-1]});
  Value total;
  for (int64_t start = 0; start < depth; start += step)
    total = add_optional(total, sum(slice(a, 2, {start, start + step}) * slice(b, 2, {start, start + step}), {2}));
  return reshape_to(total, shape);
}

Value checked_indices(const Application& op) {
  const auto& index = op.attributes<IndexAttributes>();
  return emit_own(CheckedIndices{op[0].shape()[index.axis], index.wraps, op.node.kind}, {op[1]}, op[1].type());
}

/// A scatter that is not a sum, at each update's offset in the flat `x`.
Value scatter_flat(const Value& x, const Value& indices, const Value& updates, int64_t axis, ScatterMode mode) {
  const Ints strides = strides_of(x.shape());
  Value offsets;
  for (int i = 0; i < x.rank(); ++i) {
    const Value line = along_axis(x.graph().iota({x.shape()[i]}, 0, DType::I32), i, x.rank());
    offsets = add_optional(offsets, (i == axis ? cast(indices, DType::I32) : line) * strides[i]);
  }
  return reshape_like(scatter_along(flatten(x), flatten(offsets), flatten(updates), 0, mode), x);
}

/// On a GPU, any of several updates to one place might win. So each place finds its last one, and fetches it.
Value scatter_in_order(const Value& x, const Value& indices, const Value& updates, int64_t axis) {
  const Value none = x.graph().full(indices.shape().with(axis, x.shape()[axis]), -1, DType::I32);
  const Value turns = x.graph().iota(indices.shape(), axis, DType::I32);
  const Value last = scatter_flat(none, indices, turns, axis, ScatterMode::Max);
  return where(last < 0, x, gather_along(updates, maximum(last, 0), axis));
}

Value fit_scatter(const Application& op) {
  const auto [axis, wraps, mode] = op.attributes<IndexAttributes>();
  const Value indices = checked_indices(op);
  if (mode == ScatterMode::Replace) return scatter_in_order(op[0], indices, op[2], axis);
  const Value x = widened(op[0]), updates = widened(op[2]);
  if (mode == ScatterMode::Add) return cast(scatter_along(x, indices, updates, axis, mode), op.type().dtype);
  Value y = scatter_flat(x, indices, updates, axis, mode);
  if (is_float(y.dtype()) && mode != ScatterMode::Mul) {  // a sum passes NaN on, where MLX's max and min may drop it
    const auto nans = [](const Value& values) { return where(is_nan(values), values, 0); };
    y = y + scatter_along(nans(x), indices, nans(updates), axis, ScatterMode::Add);
  }
  return cast(y, op.type().dtype);
}

/// For a node with an empty operand or result. MLX refuses many of these.
Value without_data(const Application& op) {
  const auto filled = [&](Scalar value) { return op.graph.full(op.type().shape, value, op.type().dtype); };
  const OpKind kind = op.node.kind;
  if (kind == OpKind::Gather || kind == OpKind::Scatter) {
    const Value result = kind == OpKind::Scatter ? op[0] : filled(0);
    return is_empty(op[1].type()) ? result : emit(OpKind::Barrier, {result, checked_indices(op)});
  }
  if (is_empty(op.type())) return filled(0);
  if (op_of(kind).op_class == OpClass::Reduction) return filled(reduction_identity(kind, op.type().dtype));
  if (kind == OpKind::Pad) return filled(op.attributes<PadAttributes>().value);
  if (kind != OpKind::Concat && kind != OpKind::Barrier) return filled(0);  // a sum of nothing
  Values operands = op.operands;
  std::erase_if(operands, [](const Value& operand) { return is_empty(operand.type()); });
  return emit(kind, operands, op.node.attributes);
}

Values fit(const Application& op, size_t /*index*/) {
  using enum OpKind;
  if (touches_nothing(op)) return {without_data(op)};
  const DType dtype = op.type().dtype;
  switch (op.node.kind) {
    case StopGradient: return {op[0]};
    case Sign: return is_float(dtype) ? Values{where(is_nan(op[0]), op[0], sign(op[0]))} : Values();
    case Div: return is_float(dtype) ? Values() : Values{fit_division(op)};
    case Rem: return {fit_division(op)};
    case Pow: return is_signed_integer(dtype) ? Values{fit_integer_power(op[0], op[1])} : Values();
    case ShiftLeft:
    case ShiftRight: return fit_shift(op);
    case Cast: return is_float(op[0].dtype()) && is_integer(dtype) ? Values{saturate(op[0], dtype)} : Values();
    case ReduceSum:
    case ReduceProd:
    case CumSum: return {cast(again(op, widen(op[0])), dtype)};
    case ArgMax:
    case ArgMin: return {fit_arg_reduction(op)};
    case ArgSort: return {fit_sort(op)};
    case MatMul: return is_float(dtype) ? Values() : Values{fit_integer_matmul(op)};
    case Gather: return {emit(Gather, {op[0], checked_indices(op)}, op.node.attributes)};
    case Scatter: return {fit_scatter(op)};
    default: return {};
  }
}

}  // namespace

Graph fit_primitives(const Graph& graph) { return rewrite(graph, fit); }

}  // namespace cotan::mlx

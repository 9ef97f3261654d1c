// Reductions, and the other primitives that work along whole axes: arg-reductions, cumulative sum and sort.
#include "ops/reductions.h"

#include <cmath>

#include "ops/family.h"
#include "ops/open_sizes.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

bool is_extremum(OpKind kind) { return kind == OpKind::ReduceMax || kind == OpKind::ReduceMin; }

Types infer_reduction(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  TensorType type = operands[0];
  check(is_extremum(node.kind) || type.dtype != DType::Bool, "needs numbers, but was given {}", type);
  for (const int64_t axis : attributes<AxesAttributes>(node).axes) type.shape = type.shape.with(axis, 1);
  return {type};
}

template <const auto& kCombine>
Tensor evaluate_reduction(const Node& node, const Tensors& operands) {
  const TensorType& type = node.results[0];
  Ints strides = strides_of(type.shape);
  for (const int64_t axis : attributes<AxesAttributes>(node).axes) strides[axis] = 0;
  const Ints targets = strided_offsets(operands[0].shape(), strides);
  return in_wide_type(type.dtype, [&]<class T>(T) {
    const std::vector<T> x = operands[0].to_vector<T>();
    std::vector<T> y(type.shape.element_count(), reduction_identity(node.kind, type.dtype).as<T>());
    for (size_t i = 0; i < x.size(); ++i) y[targets[i]] = kCombine(y[targets[i]], x[i]);
    return store(y, type);
  });
}

Value extremum_jvp(const Application& op, const Values& tangents) {
  if (op[0].shape().element_count() == 0) return {};
  const Ints& axes = op.attributes<AxesAttributes>().axes;
  const Value winners = widen(cast(equal(op[0], op.results[0]), op.type().dtype));
  return cast(sum(widen(tangents[0]) * winners, axes, kKeep) / sum(winners, axes, kKeep), op.type().dtype);
}

/// The product rule, on halves of each axis in turn. Dividing the product by a factor would fail at zeros.
Value product_jvp(const Application& op, const Values& tangents) {
  if (op[0].shape().element_count() == 0) return {};
  Value x = op[0], tangent = tangents[0];
  for (const int64_t axis : op.attributes<AxesAttributes>().axes) {
    while (x.shape()[axis] > 1) {
      const int64_t half = (x.shape()[axis] + 1) / 2;
      const Ints none(x.rank());
      Ints odd = none;
      odd[axis] = x.shape()[axis] % 2;
      const Values xs = split(pad(x, none, odd, {.value = 1}), {half, half}, axis);
      const Values ts = split(pad(tangent, none, odd), {half, half}, axis);
      tangent = ts[0] * xs[1] + xs[0] * ts[1];
      x = xs[0] * xs[1];
    }
  }
  return tangent;
}

Values batch_axes(const Application& op, const Mapped& /*mapped*/, int64_t /*size*/) {
  AxesAttributes over = op.attributes<AxesAttributes>();
  for (int64_t& axis : over.axes) ++axis;
  return emit_all(op.node.kind, op.operands, make_attributes(over));
}

template <const auto& kCombine>
Op reduction(OpKind kind, std::string_view name, decltype(Op::jvp) jvp, decltype(Op::transpose) transpose = nullptr) {
  return {.kind = kind,
          .name = name,
          .op_class = OpClass::Reduction,
          .infer = infer_reduction,
          .evaluate = evaluate_reduction<kCombine>,
          .jvp = jvp,
          .transpose = transpose,
          .batch = batch_axes};
}

/// Calls `body(line, first, stride)` for each line of elements along an axis.
template <class Body>
void for_each_line(const Shape& shape, int64_t axis, Body body) {
  const auto [outer, length, inner] = split_at(shape, axis);
  for (int64_t line = 0; line < outer * inner; ++line) body(line, line / inner * length * inner + line % inner, inner);
}

Types infer_arg_reduction(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  const int64_t axis = attributes<AxisAttributes>(node).axis;
  check(operands[0].shape[axis] > 0, "axis {} of {} is empty", axis, operands[0]);
  return {{operands[0].shape.with(axis, 1), DType::I64}};
}

template <const auto& kDisplaces>
Tensor evaluate_arg_reduction(const Node& node, const Tensors& operands) {
  const int64_t axis = attributes<AxisAttributes>(node).axis, length = operands[0].shape()[axis];
  return in_wide_type(operands[0].dtype(), [&]<class T>(T) {
    const std::vector<T> x = operands[0].to_vector<T>();
    Ints best(node.results[0].shape.element_count());
    for_each_line(operands[0].shape(), axis, [&](int64_t line, int64_t first, int64_t stride) {
      for (int64_t i = 1; i < length; ++i) {
        if (kDisplaces(x[first + i * stride], x[first + best[line] * stride])) best[line] = i;
      }
    });
    return store(best, node.results[0]);
  });
}

Values batch_axis(const Application& op, const Mapped& /*mapped*/, int64_t /*size*/) {
  return emit_all(op.node.kind, op.operands, make_attributes(AxisAttributes{op.attributes<AxisAttributes>().axis + 1}));
}

template <const auto& kDisplaces>
Op arg_reduction(OpKind kind, std::string_view name) {
  return {.kind = kind,
          .name = name,
          .infer = infer_arg_reduction,
          .evaluate = evaluate_arg_reduction<kDisplaces>,
          .jvp = zero_jvp,
          .batch = batch_axis};
}

Types infer_cumsum(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check(operands[0].dtype != DType::Bool, "needs numbers, but was given {}", operands[0]);
  return operands;
}

Tensor evaluate_cumsum(const Node& node, const Tensors& operands) {
  const int64_t axis = attributes<AxisAttributes>(node).axis, length = operands[0].shape()[axis];
  return in_wide_type(operands[0].dtype(), [&]<class T>(T) {
    std::vector<T> x = operands[0].to_vector<T>();
    for_each_line(operands[0].shape(), axis, [&](int64_t /*line*/, int64_t at, int64_t stride) {
      for (int64_t i = 1; i < length; ++i, at += stride) x[at + stride] = plain::kAdd(x[at], x[at + stride]);
    });
    return store(x, node.results[0]);
  });
}

Value transpose_cumsum(const Application& op, const Value& cotangent, size_t /*operand*/) {
  const int64_t axis = op.attributes<AxisAttributes>().axis;
  return reverse(cumsum(reverse(cotangent, {axis}), axis), {axis});
}

Types infer_argsort(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  return {{operands[0].shape, DType::I64}};
}

Tensor evaluate_argsort(const Node& node, const Tensors& operands) {
  const SortAttributes& sort = attributes<SortAttributes>(node);
  return in_wide_type(operands[0].dtype(), [&]<class T>(T) {
    const std::vector<T> x = operands[0].to_vector<T>();
    Ints result(x.size());
    for_each_line(operands[0].shape(), sort.axis, [&](int64_t /*line*/, int64_t first, int64_t stride) {
      Ints order = all_axes(operands[0].shape()[sort.axis]);
      std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
        if (!sort.descending) std::swap(a, b);
        return plain::kIsAbove(x[first + a * stride], x[first + b * stride]);
      });
      for (size_t i = 0; i < order.size(); ++i) result[first + i * stride] = order[i];
    });
    return store(result, node.results[0]);
  });
}

Values batch_argsort(const Application& op, const Mapped& /*mapped*/, int64_t /*size*/) {
  const SortAttributes& sort = op.attributes<SortAttributes>();
  return {argsort(op[0], {sort.axis + 1, sort.descending})};
}

Value reduce(OpKind kind, const Value& x, const Ints& axes, ReduceOptions options) {
  const Ints sorted = Check(op_of(kind).name, x).axes(axes, x.rank());
  if (sorted.empty()) return x;
  const Value kept = emit(kind, {x}, make_attributes(AxesAttributes{sorted}));
  return options.keep_dims ? kept : squeeze(kept, sorted);
}

Value emit_along(OpKind kind, const Value& x, int64_t axis) {
  return emit(kind, {x}, make_attributes(AxisAttributes{Check(op_of(kind).name, x).axis(axis, x.rank())}));
}

Value arg_reduce(OpKind kind, const Value& x, int64_t axis, ReduceOptions options) {
  const Value kept = emit_along(kind, x, axis);
  return options.keep_dims ? kept : squeeze(kept, {axis});
}

}  // namespace

Scalar reduction_identity(OpKind kind, DType dtype) {
  if (!is_extremum(kind)) return kind == OpKind::ReduceProd ? 1 : 0;
  const bool wants_lowest = kind == OpKind::ReduceMax;
  if (is_float(dtype)) return wants_lowest ? -HUGE_VAL : HUGE_VAL;
  const int bits = dtype == DType::Bool ? 1 : 8 * static_cast<int>(size_of(dtype)) - is_signed_integer(dtype);
  const uint64_t highest = ~uint64_t{0} >> (64 - bits);
  if (!wants_lowest) return highest;
  return is_signed_integer(dtype) ? static_cast<int64_t>(~highest) : 0;
}

std::string describe(const AxesAttributes& over) { return fmt::format("axes={}", over.axes); }

std::string describe(const SortAttributes& sort) {
  return fmt::format("axis={}{}", sort.axis, sort.descending ? " descending" : "");
}

Ops reduction_ops() {
  return {
      reduction<plain::kAdd>(
          OpKind::ReduceSum, "reduce_sum", linear_jvp,
          [](const Application& op, const Value& cotangent, size_t) { return broadcast_to(cotangent, op[0].shape()); }),
      reduction<plain::kMul>(OpKind::ReduceProd, "reduce_prod", product_jvp),
      reduction<plain::kMax>(OpKind::ReduceMax, "reduce_max", extremum_jvp),
      reduction<plain::kMin>(OpKind::ReduceMin, "reduce_min", extremum_jvp),
      arg_reduction<plain::kIsAbove>(OpKind::ArgMax, "argmax"),
      arg_reduction<plain::kIsBelow>(OpKind::ArgMin, "argmin"),
      {.kind = OpKind::CumSum,
       .name = "cumsum",
       .infer = infer_cumsum,
       .evaluate = evaluate_cumsum,
       .jvp = linear_jvp,
       .transpose = transpose_cumsum,
       .batch = batch_axis},
      {.kind = OpKind::ArgSort,
       .name = "argsort",
       .infer = infer_argsort,
       .evaluate = evaluate_argsort,
       .jvp = zero_jvp,
       .batch = batch_argsort},
  };
}

Value sum(const Value& x, const Ints& axes, ReduceOptions options) {
  return reduce(OpKind::ReduceSum, x, axes, options);
}
Value prod(const Value& x, const Ints& axes, ReduceOptions options) {
  return reduce(OpKind::ReduceProd, x, axes, options);
}
Value reduce_max(const Value& x, const Ints& axes, ReduceOptions options) {
  return reduce(OpKind::ReduceMax, x, axes, options);
}
Value reduce_min(const Value& x, const Ints& axes, ReduceOptions options) {
  return reduce(OpKind::ReduceMin, x, axes, options);
}

Value mean(const Value& x, const Ints& axes, ReduceOptions options) {
  const Ints sorted = Check("mean", x).axes(axes, x.rank());
  int64_t count = 1;
  for (const int64_t axis : sorted) count *= x.shape()[axis];
  // Neither the sum nor the count need fit a narrow type.
  const bool is_narrow_integer = is_integer(x.dtype()) && size_of(x.dtype()) < 8;
  const Value wide = is_narrow_integer ? cast(x, DType::I64) : widen(x);
  const Value average = sum(wide, axes, options) / count;
  if (is_float(x.dtype())) note_call(average, {BuilderCall::Kind::Mean, wide.id(), sorted});
  return average.dtype() == x.dtype() ? average : cast(average, x.dtype());  // a bare value stays bare
}

Value sum(const Value& x) { return sum(x, all_axes(x.rank())); }
Value mean(const Value& x) { return mean(x, all_axes(x.rank())); }
Value prod(const Value& x) { return prod(x, all_axes(x.rank())); }
Value reduce_max(const Value& x) { return reduce_max(x, all_axes(x.rank())); }
Value reduce_min(const Value& x) { return reduce_min(x, all_axes(x.rank())); }

Value argmax(const Value& x, int64_t axis, ReduceOptions options) {
  return arg_reduce(OpKind::ArgMax, x, axis, options);
}
Value argmin(const Value& x, int64_t axis, ReduceOptions options) {
  return arg_reduce(OpKind::ArgMin, x, axis, options);
}
Value cumsum(const Value& x, int64_t axis) { return emit_along(OpKind::CumSum, x, axis); }

Value argsort(const Value& x, SortOptions options) {
  const int64_t axis = Check("argsort", x).axis(options.axis, x.rank());
  return emit(OpKind::ArgSort, {x}, make_attributes(SortAttributes{axis, options.descending}));
}

Value sort(const Value& x, SortOptions options) { return gather_along(x, argsort(x, options), options.axis); }

}  // namespace cotan

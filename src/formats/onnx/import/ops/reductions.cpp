// Importers for reductions, running sums and products, and top-k.
#include <cmath>

#include "cotan/numerics.h"
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

using Reducer = Value (*)(const Value& x, const Ints& axes, ReduceOptions options);

template <Reducer reducer>
Value reduce(const Call& op) {
  const int64_t axes_moved_in = op.node.op_type == "ReduceSum" ? 13 : 18;
  Ints axes = op.attribute_or_input("axes", axes_moved_in, 1).value_or(Ints());
  // With no axes at all, the steps before and after the reduction still apply.
  if (axes.empty() && !op.flag("noop_with_empty_axes")) axes = all_axes(op[0].rank());
  return reducer(op[0], op.check.axes(axes, op[0].rank()), {.keep_dims = op.flag("keepdims", true)});
}

/// Computes in a float type wide enough for the steps between, and goes back to the operand's.
template <Reducer reducer>
Value in_floats(const Value& x, const Ints& axes, ReduceOptions options) {
  return cast(reducer(is_float(x.dtype()) ? widen(x) : cast(x, DType::F64), axes, options), x.dtype());
}

/// For a reduction that is exact on integers, and whose steps may leave the range of a 16-bit float.
template <Reducer reducer>
Value widened(const Value& x, const Ints& axes, ReduceOptions options) {
  return cast(reducer(widen(x), axes, options), x.dtype());
}

Value l1_norm(const Value& x, const Ints& axes, ReduceOptions options) { return sum(abs(x), axes, options); }
Value sum_of_squares(const Value& x, const Ints& axes, ReduceOptions options) { return sum(x * x, axes, options); }
Value l2_norm(const Value& x, const Ints& axes, ReduceOptions options) { return sqrt(sum(x * x, axes, options)); }
Value log_sum(const Value& x, const Ints& axes, ReduceOptions options) { return log(sum(x, axes, options)); }

Value any_mean(const Value& x, const Ints& axes, ReduceOptions options) {
  return is_float(x.dtype()) ? mean(x, axes, options) : in_floats<mean>(x, axes, options);
}

Value log_sum_exp(const Value& x, const Ints& axes, ReduceOptions options) {
  return logsumexp(x, axes, {.keep_dims = options.keep_dims});
}

template <Reducer reducer>
Value extreme(const Value& x, const Ints& axes, ReduceOptions options) {
  return cast(reducer(x.dtype() == DType::Bool ? cast(x, DType::U8) : x, axes, options), x.dtype());
}

template <Value (*find)(const Value&, int64_t, ReduceOptions)>
Value position_of(const Call& op) {
  const int64_t axis = op.axis(op[0].rank(), 0);
  const ReduceOptions options{.keep_dims = op.flag("keepdims", true)};
  if (!op.flag("select_last_index")) return find(op[0], axis, options);
  return op[0].shape()[axis] - 1 - find(reverse(op[0], {axis}), axis, options);
}

/// Moves the elements `distance` places along the axis, with `filler` behind them.
Value shift(const Value& x, int64_t axis, int64_t distance, Scalar filler) {
  Ints before(x.rank()), after(x.rank());
  before[axis] = std::min(distance, x.shape()[axis]);
  after[axis] = -before[axis];
  return pad(x, before, after, {.value = filler});
}

/// In log2(n) steps, each of which doubles the length of the runs that have been multiplied.
Value cumprod(const Value& x, int64_t axis) {
  Value result = x;
  for (int64_t run = 1; run < x.shape()[axis]; run *= 2) result = result * shift(result, axis, run, 1);
  return result;
}

/// In the same steps as `cumprod`.
Value log_cumsum_exp(const Call& op) {
  const int64_t axis = op.axis(op[0].rank(), 0);
  Value result = widen(op[0]);
  for (int64_t run = 1; run < result.shape()[axis]; run *= 2)
    result = logsumexp(stack({result, shift(result, axis, run, -INFINITY)}), {0});
  return cast(result, op[0].dtype());
}

template <Value (*scan)(const Value&, int64_t), int identity>
Value cumulative(const Call& op) {
  const int64_t axis = op.check.axis(op.known_int(1), op[0].rank());
  const auto oriented = [&](const Value& x) { return op.flag("reverse") ? reverse(x, {axis}) : x; };
  const Value x = oriented(widen(op[0]));
  return cast(oriented(scan(op.flag("exclusive") ? shift(x, axis, 1, identity) : x, axis)), op[0].dtype());
}

Values extremes(const Call& op) {
  const Value& x = op[0];
  const int64_t axis = op.axis(x.rank(), -1);
  op.check_spelling("k", 10, 1);
  const int64_t k = op.opset < 10 ? op.integer("k") : op.known_int(1);
  const auto [values, indices] = top_k(x, k, {.axis = axis, .largest = op.flag("largest", true)});
  return {values, indices};
}

constexpr std::string_view kReduceAttributes = "axes keepdims noop_with_empty_axes";

constexpr Importer kImporters[] = {
    {"ArgMax", position_of<argmax>, "x", "axis keepdims select_last_index"},
    {"ArgMin", position_of<argmin>, "x", "axis keepdims select_last_index"},
    {"CumProd", cumulative<cumprod, 1>, "x axis", "exclusive reverse"},
    {"CumSum", cumulative<cumsum, 0>, "x axis", "exclusive reverse"},
    {"LogCumSumExp", log_cumsum_exp, "x", "axis"},
    {"ReduceL1", reduce<l1_norm>, "x axes", kReduceAttributes},
    {"ReduceL2", reduce<in_floats<l2_norm>>, "x axes", kReduceAttributes},
    {"ReduceLogSum", reduce<in_floats<log_sum>>, "x axes", kReduceAttributes},
    {"ReduceLogSumExp", reduce<in_floats<log_sum_exp>>, "x axes", kReduceAttributes},
    {"ReduceMax", reduce<extreme<reduce_max>>, "x axes", kReduceAttributes},
    {"ReduceMean", reduce<any_mean>, "x axes", kReduceAttributes},
    {"ReduceMin", reduce<extreme<reduce_min>>, "x axes", kReduceAttributes},
    {"ReduceProd", reduce<widened<prod>>, "x axes", kReduceAttributes},
    {"ReduceSum", reduce<sum>, "x axes", kReduceAttributes},
    {"ReduceSumSquare", reduce<widened<sum_of_squares>>, "x axes", kReduceAttributes},
    {"TopK", extremes, "x k", "axis k largest sorted"},
};

}  // namespace

Importers reduction_importers() { return kImporters; }

}  // namespace cotan::onnx

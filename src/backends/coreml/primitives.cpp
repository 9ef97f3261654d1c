// The primitives that Core ML lacks, or whose ties, signs or edges it leaves open, in terms of those that it has.
#include <cmath>
#include <numeric>

#include "backends/coreml/rewrites.h"
#include "ir/elements.h"
#include "ops/building.h"

namespace cotan::coreml {
namespace {

using In = const Value&;

constexpr ReduceOptions kKeep{.keep_dims = true};

/// Each element's position along the axis, ready to broadcast to `shape`.
Value positions(Graph& graph, const Shape& shape, int64_t axis) {
  check_table("Core ML", shape[axis]);
  std::vector<int32_t> numbers(shape[axis]);
  std::iota(numbers.begin(), numbers.end(), 0);
  return along_axis(graph.constant(Tensor(numbers, {shape[axis]})), axis, shape.rank());
}

Value exact_expm1(In x) {
  const Value t = tanh(x * 0.5);
  return where(abs(x) < 0.5, t * 2 / (1 - t), exp(x) - 1);
}

/// The quotient undoes the rounding of 1 + x.
Value exact_log1p(In x) {
  const Value u = x + 1, is_one = equal(u, 1);
  return where(is_one, x, log(u) * where(is_one | (x > 1), 1, x / (u - 1)));
}

// An integer `Div` that remains is written as `floor_div`, but folds by truncating. These two are right either way.

Value floor_quotient(In a, const Operand& positive) {
  const Value q = a / positive;
  return q - cast(a - q * positive < 0, DType::I32);
}

Value truncated_quotient(In a, In b) {
  const Value divisor = where(equal(b, 0), 1, b), q = a / divisor, rest = a - q * divisor;
  return where(equal(b, 0), 0, q + cast(not_equal(rest, 0) & ((rest < 0) ^ (a < 0)), DType::I32));
}

Value lowest_bit(In x) { return x - floor_quotient(x, 2) * 2; }

Value integer_power(In a, In b) {
  return where((b < 0) & not_equal(abs(a), 1), 0, pow(a, where(b < 0, lowest_bit(b), b)));
}

/// 2^31 is no i32, so the last place of a shift is a step of its own.
Value shifted(OpKind kind, In a, In b) {
  const Value is_all_out = (b < 0) | (b > 31), places = where(is_all_out, 31, b);
  const Value most = pow(2, minimum(places, 30)), last = maximum(places, 30) - 29;
  if (kind == OpKind::ShiftLeft) return where(is_all_out, 0, a * most * last);
  return floor_quotient(floor_quotient(a, most), last);
}

Value bitwise(OpKind kind, In a, In b) {
  std::vector<int32_t> powers(31);
  for (size_t bit = 0; bit < powers.size(); ++bit) powers[bit] = 1 << bit;
  const Value weights = a.graph().constant(Tensor(powers, {31}));
  const auto bits = [&](In x) { return lowest_bit(floor_quotient(reshape(x, {-1, 1}), weights)); };
  const Value sign_bit = cast((a < 0) & (b < 0), DType::I32) * INT32_MIN;
  Value both = reshape_like(sum(bits(a) * bits(b) * weights, {1}), a) + sign_bit;
  if (kind == OpKind::And) return both;
  return (kind == OpKind::Or ? a : a - both) + (b - both);
}

/// Core ML's own arg-reductions may give any of several ties.
Value first_extremum(const Application& op) {
  const int64_t axis = op.attributes<AxisAttributes>().axis;
  const Value& x = op[0];
  Value wins = equal(x, op.node.kind == OpKind::ArgMax ? reduce_max(x, {axis}, kKeep) : reduce_min(x, {axis}, kKeep));
  if (is_float(x.dtype())) wins = wins | is_nan(x);
  return reduce_min(where(wins, positions(op.graph, x.shape(), axis), x.shape()[axis]), {axis}, kKeep);
}

/// Core ML's sort is not said to be stable. So runs of equal values are numbered, and sorted again by run and position.
Value stable_argsort(const Application& op) {
  const int64_t axis = op.attributes<SortAttributes>().axis, length = op.type().shape[axis];
  const bool descending = op.attributes<SortAttributes>().descending, has_nans = is_float(op[0].dtype());
  const Value x = has_nans ? where(is_nan(op[0]), 0, op[0]) : op[0];
  const Value order = repeat(op, {x}, op.type()), sorted = take(x, order, axis);
  const Value before = take(sorted, maximum(positions(op.graph, x.shape(), axis) - 1, 0), axis);
  Value run = cumsum(cast(not_equal(sorted, before), DType::I32), axis);
  if (has_nans) run = where(is_nan(take(op[0], order, axis)), descending ? -1 : length, run);
  return take(order, repeat(op, {run * length + order}, op.type(), make_attributes(SortAttributes{axis, false})), axis);
}

/// Core ML pads only floats, and only at the ends.
Value pad_ends(const Value& x, const Ints& before, const Ints& after, Scalar value) {
  if (is_float(x.dtype())) return pad(x, before, after, {.value = value});
  Value result = x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto edge = [&](int64_t size) { return x.graph().full(result.shape().with(axis, size), value, x.dtype()); };
    if (before[axis] + after[axis] > 0) result = concat({edge(before[axis]), result, edge(after[axis])}, axis);
  }
  return result;
}

Value padded(const Application& op) {
  const PadAttributes& padding = op.attributes<PadAttributes>();
  Value x = op[0];
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t gap = padding.interior[axis];
    if (gap == 0) continue;
    const auto [outer, length, inner] = split_at(x.shape(), axis);
    const Value spaced = pad_ends(reshape(x, {outer * length, inner}), {0, 0}, {0, gap * inner}, padding.value);
    x = slice(reshape_to(spaced, x.shape().with(axis, length * (gap + 1))), axis, {.stop = -gap});
  }
  return pad_ends(x, padding.before, padding.after, padding.value);
}

/// Indices that are not negative, and either a list along the axis or one for each element that they select.
Value plain_indices(const Application& op) {
  const IndexAttributes& index = op.attributes<IndexAttributes>();
  const int64_t count = op[1].shape()[index.axis];
  const Value indices = index.wraps ? where(op[1] < 0, op[1] + op[0].shape()[index.axis], op[1]) : op[1];
  return indices.shape().element_count() == count ? indices
                                                  : broadcast_to(indices, op[0].shape().with(index.axis, count));
}

Value scattered(const Application& op) {
  const IndexAttributes& index = op.attributes<IndexAttributes>();
  const auto combine = [&](In x, In indices, In updates, ScatterMode mode) {
    return emit(OpKind::Scatter, {x, indices, updates}, make_attributes(IndexAttributes{index.axis, false, mode}));
  };
  const Value indices = plain_indices(op);
  if (index.mode != ScatterMode::Replace) {
    return cast(combine(widen(op[0]), indices, widen(op[2]), index.mode), op.type().dtype);
  }
  // Core ML may write in any order, so every update to one place becomes the last of them.
  const Value none = op.graph.full(indices.shape().with(index.axis, op[0].shape()[index.axis]), 0, DType::I32);
  const Value turns = broadcast_to(positions(op.graph, indices.shape(), index.axis), indices.shape());
  const Value last = take(combine(none, indices, turns, ScatterMode::Max), indices, index.axis);
  return combine(op[0], indices, take(op[2], last, index.axis), index.mode);
}

/// Null for a node that stays.
Value expand_integer(const Application& op) {
  switch (op.node.kind) {
    case OpKind::Div: return truncated_quotient(op[0], op[1]);
    case OpKind::Rem: return where(equal(op[1], 0), 0, op[0] - truncated_quotient(op[0], op[1]) * op[1]);
    case OpKind::Pow: return integer_power(op[0], op[1]);
    case OpKind::Not: return -1 - op[0];
    case OpKind::And:
    case OpKind::Or:
    case OpKind::Xor: return bitwise(op.node.kind, op[0], op[1]);
    case OpKind::ShiftLeft:
    case OpKind::ShiftRight: return shifted(op.node.kind, op[0], op[1]);
    default: return {};
  }
}

Value expand(const Application& op) {
  const auto& [shape, dtype] = op.type();
  if (const Value result = dtype == DType::I32 ? expand_integer(op) : Value()) return result;
  switch (op.node.kind) {
    case OpKind::Iota:
      return broadcast_to(cast(positions(op.graph, shape, op.attributes<AxisAttributes>().axis), dtype), shape);
    case OpKind::StopGradient: return op[0];  // from a decomposition in `expand_layers`
    case OpKind::Neg: return op[0] * -1;
    case OpKind::Expm1: return cast(exact_expm1(widen(op[0])), dtype);
    case OpKind::Log1p: return cast(exact_log1p(widen(op[0])), dtype);
    case OpKind::Rem: return fmod(abs(op[0]), abs(op[1])) * sign(op[0]);
    case OpKind::ReduceSum:
    case OpKind::ReduceProd:
    case OpKind::CumSum: return cast(repeat(op, {widen(op[0])}, {shape, accumulator_type(dtype)}), dtype);
    case OpKind::ArgMax:
    case OpKind::ArgMin: return first_extremum(op);
    case OpKind::ArgSort: return stable_argsort(op);
    case OpKind::Pad: return padded(op);
    case OpKind::Gather: return take(op[0], plain_indices(op), op.attributes<IndexAttributes>().axis);
    case OpKind::Scatter: return scattered(op);
    default: return {};
  }
}

}  // namespace

Graph expand_primitives(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t) {
    const Value result = expand(op);
    return result ? Values{result} : Values();
  });
}

}  // namespace cotan::coreml

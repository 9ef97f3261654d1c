// The primitives that place their operands in a larger result: pad and concat.
#include "ir/bare.h"
#include "ops/family.h"
#include "ops/open_sizes.h"

namespace cotan {
namespace {

Types infer_pad(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  const auto& [before, after, interior, value] = attributes<PadAttributes>(node);
  Ints sizes = operands[0].shape.to_vector();
  check(before.size() == sizes.size() && after.size() == sizes.size() && interior.size() == sizes.size(),
        "ranks differ");
  check(fits(value, operands[0].dtype), "{} cannot hold {}", operands[0].dtype, value);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    check(std::min({before[axis], after[axis], interior[axis]}) >= 0, "padding is negative");
    sizes[axis] += before[axis] + after[axis] + std::max<int64_t>(sizes[axis] - 1, 0) * interior[axis];
  }
  return {{sizes, operands[0].dtype}};
}

Tensor evaluate_pad(const Node& node, const Tensors& operands) {
  const PadAttributes& padding = attributes<PadAttributes>(node);
  Tensor result = Tensor::full(node.results[0].shape, padding.value, operands[0].dtype());
  Ints strides = strides_of(result.shape());
  int64_t offset = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    offset += padding.before[axis] * strides[axis];
    strides[axis] *= padding.interior[axis] + 1;
  }
  put(result, strided_offsets(operands[0].shape(), strides, offset), operands[0]);
  return result;
}

Value pad_jvp(const Application& op, const Values& tangents) {
  PadAttributes padding = op.attributes<PadAttributes>();
  padding.value = 0.0;
  return emit(OpKind::Pad, tangents, make_attributes(padding));
}

Value transpose_pad(const Application& op, const Value& cotangent, size_t /*operand*/) {
  const PadAttributes& padding = op.attributes<PadAttributes>();
  SliceAttributes range{padding.before, padding.interior};
  for (int64_t& step : range.step) ++step;
  return emit(OpKind::Slice, {cotangent}, make_attributes(range), {op[0].type()});
}

Values batch_pad(const Application& op, const Mapped& /*mapped*/, int64_t /*size*/) {
  PadAttributes padding = op.attributes<PadAttributes>();
  for (Ints* list : {&padding.before, &padding.after, &padding.interior}) list->insert(list->begin(), 0);
  return emit_all(OpKind::Pad, op.operands, make_attributes(padding));
}

Types infer_concat(const Node& node, const Types& operands, const Check& check) {
  const int64_t axis = attributes<AxisAttributes>(node).axis;
  TensorType type{operands.at(0).shape.with(axis, 0), operands[0].dtype};
  const Shape rest = type.shape;
  for (const TensorType& part : operands) {
    check(part.dtype == type.dtype && part.shape.rank() == rest.rank() && part.shape.with(axis, 0) == rest,
          "{} and {} differ apart from axis {}", operands[0], part, axis);
    type.shape = type.shape.with(axis, type.shape[axis] + part.shape[axis]);
  }
  return {type};
}

Tensor evaluate_concat(const Node& node, const Tensors& operands) {
  const int64_t axis = attributes<AxisAttributes>(node).axis;
  Tensor result = Tensor::empty(node.results[0].shape, node.results[0].dtype);
  const Ints strides = strides_of(result.shape());
  int64_t start = 0;
  for (const Tensor& part : operands) {
    put(result, strided_offsets(part.shape(), strides, start * strides[axis]), part);
    start += part.shape()[axis];
  }
  return result;
}

Value transpose_concat(const Application& op, const Value& cotangent, size_t operand) {
  const int64_t axis = op.attributes<AxisAttributes>().axis;
  int64_t start = 0;
  for (size_t i = 0; i < operand; ++i) start += op[i].shape()[axis];
  return slice(cotangent, axis, {start, start + op[operand].shape()[axis]});
}

Values batch_concat(const Application& op, const Mapped& mapped, int64_t size) {
  Values parts;
  for (size_t i = 0; i < mapped.size(); ++i) parts.push_back(with_batch(op[i], mapped[i], size));
  return {concat(parts, op.attributes<AxisAttributes>().axis + 1)};
}

/// Where a position outside an axis of `size` reads from.
int64_t folded_position(int64_t position, int64_t size, PadMode mode) {
  if (mode == PadMode::Edge || size == 1) return std::clamp<int64_t>(position, 0, size - 1);
  const int64_t period = mode == PadMode::Wrap ? size : 2 * size - 2;
  const int64_t phase = (position % period + period) % period;
  return phase < size ? phase : period - phase;
}

/// The same for `count` positions from `first` on, as arithmetic that a saved model can do at other sizes.
Value folded_positions(Graph& graph, int64_t first, int64_t count, int64_t size, PadMode mode) {
  const Value positions = graph.iota({count}) + first;
  if (mode == PadMode::Edge) return minimum(maximum(positions, 0), size - 1);
  if (mode == PadMode::Wrap) return remainder(positions, size);
  const int64_t period = std::max<int64_t>(2 * size - 2, 1);
  const Value phase = remainder(positions, period);
  return minimum(phase, period - phase);
}

}  // namespace

std::string describe(const PadAttributes& pad) {
  return fmt::format("before={} after={} interior={} value={}", pad.before, pad.after, pad.interior, pad.value);
}

Ops joining_ops() {
  return {
      {.kind = OpKind::Pad,
       .name = "pad",
       .infer = infer_pad,
       .evaluate = evaluate_pad,
       .jvp = pad_jvp,
       .transpose = transpose_pad,
       .batch = batch_pad},
      {.kind = OpKind::Concat,
       .name = "concat",
       .infer = infer_concat,
       .evaluate = evaluate_concat,
       .jvp = linear_jvp,
       .transpose = transpose_concat,
       .batch = batch_concat},
  };
}

Value concat(const Values& parts, int64_t axis) {
  require(!parts.empty(), "concat: there is nothing to join");
  const Check check("concat", parts[0]);
  axis = check.axis(axis, parts[0].rank());
  return parts.size() == 1 ? parts[0]
                           : emit(OpKind::Concat, unified(parts, "concat"), make_attributes(AxisAttributes{axis}));
}

Value stack(const Values& parts, int64_t axis) {
  Values slabs;
  for (const Value& part : parts) slabs.push_back(unsqueeze(part, {axis}));
  return concat(slabs, axis);
}

Value pad(const Value& x, const Ints& before, const Ints& after, const PadOptions& options) {
  constexpr int64_t kMostPadding = int64_t{1} << 40;  // keeps the sums below from overflowing
  const Check check("pad", x);
  check(before.size() == x.rank() && after.size() == x.rank(),
        "{} needs padding for each axis, but was given {} and {}", x.shape(), before, after);
  PadAttributes padding{before, after, Ints(x.rank()), options.value};
  Value result = x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.shape()[axis], front = before[axis], back = after[axis];
    check(std::max(front, back) < kMostPadding && std::min(front, back) > -kMostPadding && size + front + back >= 0,
          "padding {} and {} does not fit {}", before, after, x.shape());
    // Cropping comes first. What it takes beyond the data, it takes from the other side's padding.
    const int64_t start = std::clamp<int64_t>(-front, 0, size), stop = std::clamp(size + back, start, size);
    result = slice(result, axis, {start, stop});
    const int64_t added = size + front + back - (stop - start);
    padding.before[axis] = std::clamp<int64_t>(front, 0, added);
    padding.after[axis] = added - padding.before[axis];
    if (options.mode == PadMode::Constant || added == 0) continue;

    check(stop > start, "axis {} is empty, so there is nothing to repeat", axis);
    if (sizes_are_open()) {
      const int64_t count = size + front + back;
      result =
          gather(result, folded_positions(x.graph(), -padding.before[axis], count, stop - start, options.mode), axis);
      continue;
    }
    check_table("pad", size + front + back);
    Ints positions;
    for (int64_t at = -padding.before[axis]; at < stop - start + padding.after[axis]; ++at) {
      positions.push_back(folded_position(at, stop - start, options.mode));
    }
    result = resample(result, axis, positions, {}, 1);
  }
  const bool adds_nothing = padding.before == padding.interior && padding.after == padding.interior;
  if (options.mode != PadMode::Constant || (adds_nothing && !sizes_are_open())) return result;
  return emit(OpKind::Pad, {result}, make_attributes(padding));
}

}  // namespace cotan

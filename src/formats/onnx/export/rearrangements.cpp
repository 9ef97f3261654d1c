// Writes reshapes, slices, reversals and pads, whose attributes are all sizes.
#include <utility>

#include "formats/onnx/export/standard_ops.h"

namespace cotan::onnx {
namespace {

Written write_reshape(const Export& op) {
  const Shapes from = op.operand_shapes(0), to = shapes_of(op.value);
  const auto is_padded = [](const Shape& a, const Shape& b) {
    return b.rank() >= a.rank() && std::equal(a.begin(), a.end(), b.end() - a.rank());
  };
  if (std::equal(from.begin(), from.end(), to.begin(), is_padded)) return *op.operands[0];

  if (std::ranges::any_of(to, [](const Shape& shape) { return shape.element_count() == 0; })) {
    // Neither shorthand below works for an empty tensor.
    if (op.out.opset() < 14)
      require_alike(op.value, [](const Value& each) { return each.shape().element_count() > 0; });
    op.out.need_opset(14, "Reshape");
    return op.result(op.out.add("Reshape", {op.full(0), op.sizes.shape(to)}, {integer_attribute("allowzero", 1)}));
  }
  // A 0 copies the operand's size, and one -1 takes the rest, so most shapes stay constants.
  std::vector<Series> entries;
  bool has_rest = false;
  for (int64_t axis = 0; axis < to[0].rank(); ++axis) {
    Series& entry = entries.emplace_back(series_of(to, axis));
    if (is_constant(entry)) continue;
    if (axis < from[0].rank() && entry == series_of(from, axis)) {
      entry = {0};
    } else if (!std::exchange(has_rest, true)) {
      entry = {-1};
    }
  }
  return op.result(op.out.add("Reshape", {op.full(0), op.sizes.integers(entries)}));
}

Written write_strided_slice(const Export& op) {
  const auto range = [](const Value& value) -> const SliceAttributes& {
    return attributes<SliceAttributes>(value.node());
  };
  require_alike(op.value, [&](const Value& each) { return range(each).step == range(op.value[0]).step; });
  const Shapes from = op.operand_shapes(0), to = shapes_of(op.value);
  Ints axes, steps;
  std::vector<Series> starts, ends;
  for (int64_t axis = 0; axis < to[0].rank(); ++axis) {
    const Series lengths = series_of(from, axis);
    if (lengths == series_of(to, axis)) continue;
    const int64_t step = range(op.value[0]).step[axis];
    const auto start = [&](const Value& value) { return range(value).start[axis]; };
    const Series end = op.series([&](const Value& value) { return start(value) + value.shape()[axis] * step; });
    axes.push_back(axis);
    steps.push_back(step);
    starts.push_back(op.series(start));
    ends.push_back(std::ranges::equal(end, lengths, std::greater_equal<>()) ? Series{INT64_MAX} : end);
  }
  return axes.empty() ? *op.operands[0] : op.result(write_slice(op, op.full(0), axes, starts, ends, steps));
}

Written write_reverse(const Export& op) {
  const Ints& axes = op.attributes<AxesAttributes>().axes;
  return op.result(write_slice(op, op.full(0), axes, std::vector(axes.size(), Series{-1}),
                               std::vector(axes.size(), Series{INT64_MIN}), Ints(axes.size(), -1)));
}

Written write_pad(const Export& op) {
  const auto padding = [](const Value& value) -> const PadAttributes& {
    return attributes<PadAttributes>(value.node());
  };
  const Scalar filler = padding(op.value[0]).value;
  require_alike(op.value, [&](const Value& each) { return to_string(padding(each).value) == to_string(filler); });
  if (op.operand_shapes(0) == shapes_of(op.value)) return *op.operands[0];
  std::vector<Series> pads;
  for (const auto side : {&PadAttributes::before, &PadAttributes::after}) {
    for (int64_t axis = 0; axis < op.value[0].rank(); ++axis)
      pads.push_back(op.series([&](const Value& value) { return (padding(value).*side)[axis]; }));
  }
  return op.result(
      op.out.add("Pad", {op.full(0), op.sizes.integers(pads), op.out.scalar(filler, op.value[0].dtype())}));
}

}  // namespace

std::string write_slice(const Export& op, const std::string& x, const Ints& axes, const std::vector<Series>& starts,
                        const std::vector<Series>& ends, const Ints& steps) {
  op.out.need_opset(10, "Slice");
  return op.out.add(
      "Slice", {x, op.sizes.integers(starts), op.sizes.integers(ends), op.out.integers(axes), op.out.integers(steps)});
}

Written write_rearrangement(const Export& op) {
  switch (op.node().kind) {
    case OpKind::Reshape: return write_reshape(op);
    case OpKind::Slice: return write_strided_slice(op);
    case OpKind::Reverse: return write_reverse(op);
    default: return write_pad(op);
  }
}

}  // namespace cotan::onnx

// Writes constants, of which those that hold sizes become arithmetic on shapes.
#include "formats/onnx/export/standard_ops.h"

namespace cotan::onnx {
namespace {

/// Runtimes mishandle broadcasts to an empty shape, so these are made directly.
Written write_empty(const Export& op) {
  const Shapes shapes = shapes_of(op.value);
  const DType dtype = op.value[0].dtype();
  if (is_constant(shapes)) return op.result(op.out.constant(Tensor::zeros(shapes[0], dtype)));
  return op.result(op.out.cast(op.out.add("ConstantOfShape", {op.sizes.shape(shapes)}), dtype));
}

}  // namespace

Written write_number(const Export& op, const std::vector<Scalar>& numbers) {
  const DType dtype = op.value[0].dtype();
  std::vector<double> reals;
  Series integers;
  for (const Scalar number : numbers) {
    reals.push_back(number.as<double>());
    integers.push_back(is_float(dtype) ? std::bit_cast<int64_t>(reals.back()) : number.as<int64_t>());
  }
  const Shapes scalar(numbers.size());
  if (is_constant(integers)) return {op.out.scalar(numbers[0], dtype), scalar};
  return {is_float(dtype) ? op.sizes.real(reals, dtype) : op.out.cast(op.sizes.integer(integers), dtype), scalar};
}

Written positions_along(const Export& op, int64_t axis) {
  const Series count = series_of(shapes_of(op.value), axis);
  Ints column(op.value[0].rank() - axis, 1);
  Written positions{
      op.out.add("Range", {op.out.scalar(0, DType::I64), op.sizes.integer(count), op.out.scalar(1, DType::I64)})};
  for (const int64_t size : count) positions.shapes.push_back(Shape(column).with(0, size));
  column[0] = -1;
  if (column.size() > 1) positions.name = op.out.add("Reshape", {positions.name, op.out.integers(column)});
  return positions;
}

Written write_constant(const Export& op) {
  if (is_empty(op.value)) return write_empty(op);
  const Node& node = op.node();
  const auto all_are = [&](OpKind kind, bool must_equal) {
    return std::all_of(op.value.begin(), op.value.end(), [&](const Value& each) {
      return each.node().kind == kind && (!must_equal || each.node().attributes->text == node.attributes->text);
    });
  };
  if (all_are(OpKind::Fill, false)) {
    std::vector<Scalar> numbers;
    for (const Value& each : op.value) numbers.push_back(attributes<FillAttributes>(each.node()).value);
    return write_number(op, numbers);
  }
  if (all_are(OpKind::Iota, true)) {
    Written positions = positions_along(op, attributes<AxisAttributes>(node).axis);
    if (op.value[0].dtype() != DType::I64) positions.name = op.out.cast(positions.name, op.value[0].dtype());
    return positions;
  }
  if (all_are(OpKind::Constant, true) && is_constant(shapes_of(op.value))) {
    return op.result(op.out.constant(attributes<ConstantAttributes>(node).value));
  }
  return write_table(op);
}

}  // namespace cotan::onnx

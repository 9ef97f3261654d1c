// Writes constants. One that was folded from a dynamic size, such as a list of positions or a causal mask, is
// recognised and computed again in the file.
#include "formats/onnx/export/standard_ops.h"
#include "ir/elements.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

/// The number in each sample, as a scalar of the value's type.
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

/// Each sample's elements.
class Folded {
 public:
  explicit Folded(const Export& op) : op_(op) {
    for (const Value& each : op.value) tensors_.push_back(constant_value(each));
  }

  std::optional<Written> as_uniform() const {
    if (!everywhere([](const Tensor& tensor, int64_t i) { return at(tensor, i) == at(tensor, 0); }))
      return std::nullopt;
    return write_number(op_, first_elements());
  }

  /// A start, plus a step for each position along the axis.
  std::optional<Written> as_ramp(int64_t axis) const {
    const auto step = [&](const Tensor& tensor) {
      return at(tensor, split_at(tensor.shape(), axis).inner) - at(tensor, 0);
    };
    const bool is_ramp = op_.value[0].dtype() != DType::Bool && everywhere([&](const Tensor& tensor, int64_t i) {
                           return tensor.shape()[axis] > 1 &&
                                  at(tensor, i) == at(tensor, 0) + step(tensor) * coordinate(tensor, i, axis);
                         });
    if (!is_ramp) return std::nullopt;
    std::vector<Scalar> steps;
    for (const Tensor& tensor : tensors_) steps.emplace_back(step(tensor));
    Written ramp = positions_along(op_, axis);
    ramp.name = op_.out.add("Mul", {op_.out.cast(ramp.name, op_.value[0].dtype()), write_number(op_, steps).name});
    ramp.name = op_.out.add("Add", {ramp.name, write_number(op_, first_elements()).name});
    return ramp;
  }

  /// One value on and below the diagonal of the last two axes, and another above it.
  std::optional<Written> as_triangle() const {
    const int64_t rank = op_.value[0].rank();
    const bool is_triangle = rank >= 2 && everywhere([&](const Tensor& tensor, int64_t i) {
                               const bool is_above = coordinate(tensor, i, rank - 1) > coordinate(tensor, i, rank - 2);
                               return tensor.shape()[-1] > 1 && at(tensor, i) == at(tensors_[0], is_above);
                             });
    if (!is_triangle) return std::nullopt;
    // Gathering from the two values works for every type.
    const std::string is_above =
        op_.out.add("Less", {positions_along(op_, rank - 2).name, positions_along(op_, rank - 1).name});
    const Tensor choices = tensors_[0].reshape({tensors_[0].element_count()}).rows(0, 2);
    Written triangle{op_.out.add("Gather", {op_.out.constant(choices), op_.out.cast(is_above, DType::I64)})};
    for (const Tensor& tensor : tensors_) triangle.shapes.push_back({tensor.shape()[-2], tensor.shape()[-1]});
    return triangle;
  }

 private:
  static double at(const Tensor& tensor, int64_t position) { return element(tensor, position).as<double>(); }
  static int64_t coordinate(const Tensor& tensor, int64_t position, int64_t axis) {
    return position / split_at(tensor.shape(), axis).inner % tensor.shape()[axis];
  }

  bool everywhere(const std::function<bool(const Tensor&, int64_t)>& holds) const {
    for (const Tensor& tensor : tensors_) {
      if (tensor.element_count() == 0) return false;
      for (int64_t i = 0; i < tensor.element_count(); ++i) {
        if (!holds(tensor, i)) return false;
      }
    }
    return true;
  }

  std::vector<Scalar> first_elements() const {
    std::vector<Scalar> numbers;
    for (const Tensor& tensor : tensors_) numbers.push_back(element(tensor, 0));
    return numbers;
  }

  const Export& op_;
  Tensors tensors_;
};

Written write_folded(const Export& op) {
  const Folded folded(op);
  std::optional<Written> written = folded.as_uniform();
  for (int64_t axis = 0; !written && axis < op.value[0].rank(); ++axis) written = folded.as_ramp(axis);
  if (!written) written = folded.as_triangle();
  if (written) return *written;
  fail(ErrorKind::Unsupported,
       "this constant, {}, was computed from a dynamic axis; fix the sizes first, with `graph(feeds)` or --shape",
       op.value[0].type());
}

/// Runtimes mishandle broadcasts to an empty shape, so these are made directly.
Written write_empty(const Export& op) {
  const Shapes shapes = shapes_of(op.value);
  const DType dtype = op.value[0].dtype();
  if (is_constant(shapes)) return op.result(op.out.constant(Tensor::zeros(shapes[0], dtype)));
  return op.result(op.out.cast(op.out.add("ConstantOfShape", {op.sizes.shape(shapes)}), dtype));
}

}  // namespace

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
  return write_folded(op);
}

}  // namespace cotan::onnx

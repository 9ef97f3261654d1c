// Writes constants. A table that a builder made for a dynamic size, such as a list of positions or a causal mask, is
// recognised and computed again in the file.
#include <cstring>
#include <utility>

#include "formats/onnx/export/standard_ops.h"
#include "ir/elements.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kMostListed = 2 * kMaxRank;  // numbers in a shape, or in its pads
constexpr int64_t kMostDiagonals = 1 << 16;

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
class Tables {
 public:
  explicit Tables(const Export& op) : op_(op), dtype_(op.value[0].dtype()), width_(size_of(dtype_)) {
    for (const Value& each : op.value) {
      const Tensor tensor = constant_value(each);
      if (!tensor) fail_for_dynamic_axes(fmt::format("this constant, {}, is too large to compare", each.type()));
      tensors_.push_back(tensor);
    }
    require_alike(op.value, [](const Value& each) { return each.shape().element_count() > 0; });
  }

  /// A few numbers that each follow a formula, as those of a shape do.
  std::optional<Written> as_list() const {
    const Shapes shapes = shapes_of(op_.value);
    if (!is_constant(shapes) || shapes[0].rank() != 1 || shapes[0][0] > kMostListed) return std::nullopt;
    Strings entries;
    for (int64_t i = 0; i < shapes[0][0]; ++i)
      entries.push_back(op_.out.add("Reshape", {write_number(op_, elements_at(i)).name, op_.out.integers({1})}));
    return op_.result(op_.out.add("Concat", entries, {integer_attribute("axis", 0)}));
  }

  std::optional<Written> as_uniform() const {
    const auto is_uniform = [&](const Tensor& tensor) { return repeats(tensor, 0, 1, tensor.element_count() - 1); };
    return std::ranges::all_of(tensors_, is_uniform) ? std::optional(write_number(op_, elements_at(0))) : std::nullopt;
  }

  /// A start, plus a step for each position along the axis.
  std::optional<Written> as_ramp(int64_t axis) const {
    if (dtype_ == DType::Bool || tensors_[0].shape()[axis] < 2) return std::nullopt;
    std::vector<Scalar> steps;
    for (const Tensor& tensor : tensors_) {
      const auto [outer, length, inner] = split_at(tensor.shape(), axis);
      const double start = at(tensor, 0), step = length > 1 ? at(tensor, inner) - start : steps[0].as<double>();
      for (int64_t i = 0; i < length; ++i) {
        if (at(tensor, i * inner) != start + step * i || !repeats(tensor, i * inner, 1, inner - 1)) return std::nullopt;
      }
      if (!repeats(tensor, 0, length * inner, (outer - 1) * length * inner)) return std::nullopt;
      steps.emplace_back(step);
    }
    Written ramp = positions_along(op_, axis);
    ramp.name = op_.out.add("Mul", {op_.out.cast(ramp.name, dtype_), write_number(op_, steps).name});
    ramp.name = op_.out.add("Add", {ramp.name, write_number(op_, elements_at(0)).name});
    return ramp;
  }

  /// One value on each diagonal of the last two axes, as in a causal or banded mask.
  std::optional<Written> as_diagonals() const {
    const int64_t rank = op_.value[0].rank();
    const std::optional<Diagonals> found = rank >= 2 ? find_diagonals() : std::nullopt;
    if (!found) return std::nullopt;
    const auto& [lowest, values] = *found;
    const auto number = [&](int64_t value) { return op_.out.scalar(value, DType::I64); };
    std::string place = op_.out.add("Sub", {positions_along(op_, rank - 1).name, positions_along(op_, rank - 2).name});
    place = op_.out.add("Max", {op_.out.add("Sub", {place, number(lowest)}), number(0)});
    place = op_.out.add("Min", {place, number(std::ssize(values) - 1)});
    // Gathering from the values works for every type.
    Written band{op_.out.add("Gather", {op_.out.constant(Tensor(values, {std::ssize(values)}).cast(dtype_)), place})};
    for (const Tensor& tensor : tensors_) band.shapes.push_back({tensor.shape()[-2], tensor.shape()[-1]});
    return band;
  }

 private:
  /// The values from the diagonal `lowest` on. The first and the last stand for all beyond them.
  struct Diagonals {
    int64_t lowest;
    std::vector<double> values;
  };

  static double at(const Tensor& tensor, int64_t position) { return element(tensor, position).as<double>(); }

  /// Whether `count` elements from `start` on come again `distance` further on.
  bool repeats(const Tensor& tensor, int64_t start, int64_t distance, int64_t count) const {
    const char* first = static_cast<const char*>(tensor.raw()) + start * width_;
    return count == 0 || std::memcmp(first, first + distance * width_, count * width_) == 0;
  }

  std::vector<Scalar> elements_at(int64_t position) const {
    std::vector<Scalar> numbers;
    for (const Tensor& tensor : tensors_) numbers.push_back(element(tensor, position));
    return numbers;
  }

  std::optional<Diagonals> find_diagonals() const {
    int64_t most_rows = 0, most_columns = 0;
    for (const Tensor& tensor : tensors_) {
      most_rows = std::max(most_rows, tensor.shape()[-2]);
      most_columns = std::max(most_columns, tensor.shape()[-1]);
    }
    std::vector<std::optional<double>> seen(most_rows + most_columns - 1);
    for (const Tensor& tensor : tensors_) {
      const int64_t rows = tensor.shape()[-2], columns = tensor.shape()[-1];
      if (!repeats(tensor, 0, rows * columns, tensor.element_count() - rows * columns)) return std::nullopt;
      for (int64_t row = 0; row + 1 < rows; ++row) {
        if (!repeats(tensor, row * columns, columns + 1, columns - 1)) return std::nullopt;
      }
      for (int64_t diagonal = 1 - rows; diagonal < columns; ++diagonal) {
        const double value = at(tensor, diagonal < 0 ? -diagonal * columns : diagonal);
        if (std::exchange(seen[diagonal + most_rows - 1], value).value_or(value) != value) return std::nullopt;
      }
    }
    size_t first = 0, last = seen.size() - 1;
    while (first < last && seen[first] == seen[first + 1]) ++first;
    while (last > first && seen[last] == seen[last - 1]) --last;
    if (last - first >= kMostDiagonals) return std::nullopt;
    Diagonals diagonals{static_cast<int64_t>(first) + 1 - most_rows};
    for (size_t i = first; i <= last; ++i) diagonals.values.push_back(*seen[i]);
    return diagonals;
  }

  const Export& op_;
  DType dtype_;
  size_t width_;
  Tensors tensors_;
};

Written write_table(const Export& op) {
  const Tables tables(op);
  if (const std::optional<Written> list = tables.as_list()) return *list;
  std::optional<Written> written = tables.as_uniform();
  for (int64_t axis = 0; !written && axis < op.value[0].rank(); ++axis) written = tables.as_ramp(axis);
  if (!written) written = tables.as_diagonals();
  if (!written)
    fail_for_dynamic_axes(fmt::format("this constant, {}, was computed from a dynamic axis", op.value[0].type()));
  op.sizes.assumptions().has_tables = true;
  return *written;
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
  return write_table(op);
}

}  // namespace cotan::onnx

// Recognises a table that a builder made for a dynamic size, such as a list of positions or a causal mask, and computes
// it again in the file.
#include <cmath>
#include <cstring>
#include <utility>

#include "formats/onnx/export/standard_ops.h"
#include "ir/elements.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kMostListed = 2 * kMaxRank;  // numbers in a shape, or in its pads
constexpr int64_t kMostDiagonals = 1 << 16;
constexpr int64_t kLongestPeriod = 32;
constexpr double kRounding = 1e-6;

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

  /// A list that repeats, or that rises alike in each period and is held between its first and last values, as the
  /// weights and the indices do that resize by a fixed ratio.
  std::optional<Written> as_periodic() const {
    const std::optional<Period> period = op_.value[0].rank() == 1 ? find_period() : std::nullopt;
    if (!period) return std::nullopt;
    Emitter& out = op_.out;
    const Tensor first_values = Tensor(period->values, {std::ssize(period->values)}).cast(dtype_);
    const std::string length = out.scalar(std::ssize(period->values), DType::I64);
    Written list = positions_along(op_, 0);
    const std::string laps = out.cast(out.add("Div", {list.name, length}), dtype_);
    list.name = out.add("Gather", {out.constant(first_values), out.add("Mod", {list.name, length})});
    if (period->rise == 0) return list;
    std::vector<Scalar> lasts;
    for (const Tensor& tensor : tensors_) lasts.push_back(element(tensor, tensor.element_count() - 1));
    out.need_opset(12, "Max");
    list.name = out.add("Add", {list.name, out.add("Mul", {laps, out.scalar(period->rise, dtype_)})});
    list.name = out.add("Max", {list.name, write_number(op_, elements_at(0)).name});
    list.name = out.add("Min", {list.name, write_number(op_, lasts).name});
    return list;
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

  struct Period {
    std::vector<double> values;  ///< Of the first period, before they are held within bounds.
    double rise;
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

  static bool follows(const Tensor& tensor, const Period& period) {
    const std::vector<double> values = tensor.to_vector<double>();
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t laps = i / period.values.size();
      const double free = period.values[i % period.values.size()] + period.rise * static_cast<double>(laps);
      const double held = period.rise == 0 ? free : std::min(std::max(free, values.front()), values.back());
      if (!(std::abs(held - values[i]) <= kRounding)) return false;
    }
    return true;
  }

  /// Read from the middle of the first sample, which no bound reaches.
  std::optional<Period> find_period() const {
    const Tensor& first = tensors_[0];
    for (int64_t length = 1; length <= std::min(kLongestPeriod, first.element_count() / 6); ++length) {
      const int64_t laps = first.element_count() / length / 2, start = laps * length;
      Period period{.rise = is_integer(dtype_) ? at(first, start + length) - at(first, start) : 0};
      for (int64_t i = 0; i < length; ++i) period.values.push_back(at(first, start + i) - period.rise * laps);
      if (std::ranges::all_of(tensors_, [&](const Tensor& tensor) { return follows(tensor, period); })) return period;
    }
    return std::nullopt;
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

}  // namespace

Written write_table(const Export& op) {
  const Tables tables(op);
  if (const std::optional<Written> list = tables.as_list()) return *list;
  std::optional<Written> written = tables.as_uniform();
  for (int64_t axis = 0; !written && axis < op.value[0].rank(); ++axis) written = tables.as_ramp(axis);
  if (!written) written = tables.as_periodic();
  if (!written) written = tables.as_diagonals();
  if (!written)
    fail_for_dynamic_axes(fmt::format("this constant, {}, was computed from a dynamic axis", op.value[0].type()));
  op.sizes.assumptions().has_tables = true;
  return *written;
}

}  // namespace cotan::onnx

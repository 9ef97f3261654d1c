// Importers for gathers, scatters and the other ops that take positions as data.
#include "formats/onnx/import/call.h"
#include "ops/open_sizes.h"

namespace cotan::onnx {
namespace {

int64_t count_between(const Shape& shape, int64_t first, int64_t last) {
  return Shape(std::span(shape.begin() + first, shape.begin() + last)).element_count();
}

/// The part of `x` that indices of this shape reach: on the other axes they may be shorter.
Value reached_part(const Call& op, const Shape& indices, int64_t axis) {
  Value part = op[0];
  op.check(indices.rank() == part.rank(), "the indices {} and the data {} differ in rank", indices, part.shape());
  for (int64_t other = 0; other < part.rank(); ++other) {
    if (other == axis) continue;
    op.check(indices[other] <= part.shape()[other], "the indices {} are larger than the data {}", indices,
             op[0].shape());
    if (indices[other] < part.shape()[other]) part = slice(part, other, {0, indices[other]});
  }
  return part;
}

/// The indices before an exporter expanded them across the other axes, so that whole rows move at once.
Value unexpanded_indices(const Call& op, int64_t axis) {
  if (op[1].node().kind != OpKind::Broadcast) return op[1];
  const Value source = op.graph.value(op[1].node().operands[0]);
  return source.rank() == op[1].rank() && source.shape()[axis] == op[1].shape()[axis] ? source : op[1];
}

Value gather_elements(const Call& op) {
  const int64_t axis = op.axis(op[0].rank(), 0);
  return gather_along(reached_part(op, op[1].shape(), axis), unexpanded_indices(op, axis), axis);
}

/// The mean of each element and its updates, rounded down if they are integers. It divides first, so no sum overflows.
Value scatter_mean(const Value& x, const Value& indices, const Value& updates, int64_t axis) {
  const auto add = [&](const Value& own, const Value& added) {
    return scatter_along(own, indices, added, axis, ScatterMode::Add);
  };
  const DType dtype = is_float(x.dtype()) || size_of(x.dtype()) == 8 ? accumulator_type(x.dtype()) : DType::I64;
  const Value own = cast(x, dtype), added = cast(updates, dtype);
  const Value counts = add(full_like(own, 1), full_like(added, 1)), shares = gather_along(counts, indices, axis);
  const Value quotients = add(own / counts, added / shares);
  if (is_float(dtype)) return cast(quotients, x.dtype());
  const Value rest = add(fmod(own, counts), fmod(added, shares));
  return cast(quotients + (rest - remainder(rest, counts)) / counts, x.dtype());
}

Value scatter(const Call& op, const Value& x, const Value& indices, const Value& updates, int64_t axis) {
  if (op.text("reduction", "") == "mean") return scatter_mean(x, indices, updates, axis);
  const auto mode = static_cast<ScatterMode>(op.choice("reduction", {"none", "add", "mul", "max", "min"}));
  return scatter_along(x, indices, updates, axis, mode);
}

Value scatter_elements(const Call& op) {
  const Value& x = op[0];
  const int64_t axis = op.axis(x.rank(), 0);
  Value part = scatter(op, reached_part(op, op[1].shape(), axis), unexpanded_indices(op, axis), op[2], axis);
  if (op[1].shape().element_count() == 0) return x;
  if (part.shape() == x.shape()) return part;
  Ints before(x.rank()), after;
  for (int64_t i = 0; i < x.rank(); ++i) after.push_back(x.shape()[i] - part.shape()[i]);
  return where(pad(op.graph.full(part.shape(), true, DType::Bool), before, after), pad(part, before, after), x);
}

/// The number of axes that each tuple of indices, in the last axis of input 1, picks from.
int64_t tuple_length(const Call& op, int64_t batch_axes) {
  op.check(batch_axes >= 0 && op[1].rank() > batch_axes && batch_axes + op[1].shape()[-1] <= op[0].rank(),
           "the indices {} do not suit the data {}", op[1].shape(), op[0].shape());
  return op[1].shape()[-1];
}

/// Turns tuples of indices into positions in those axes merged. A tuple out of range gives a position out of range.
Value merged_positions(const Value& tuples, const Shape& shape, int64_t first_axis) {
  const Shape one = tuples.shape().with(-1, 1);
  Value position, is_valid;
  const int64_t length = tuples.shape()[-1];
  if (length == 0) return tuples.graph().full(one, 0, DType::I64);
  for (int64_t i = 0; i < length; ++i) {
    const int64_t size = shape[first_axis + i];
    Value index = cast(slice(tuples, -1, {i, i + 1}), DType::I64);
    if (length == 1) return index;
    const Value is_inside = (index >= -size) & (index < size);
    is_valid = is_valid ? is_valid & is_inside : is_inside;
    if (size == 1 && i + 1 < length && !sizes_are_open()) continue;
    position = add_optional(position ? position * size : Value(), where(index < 0, index + size, index));
  }
  return where(is_valid, position, count_between(shape, first_axis, first_axis + length));
}

Value gather_tuples(const Call& op) {
  const Shape &shape = op[0].shape(), &tuples = op[1].shape();
  const int64_t first = op.integer("batch_dims", 0), last = first + tuple_length(op, first);
  const int64_t batch = count_between(shape, 0, first);
  const Value rows =
      reshape(op[0], {batch, count_between(shape, first, last), count_between(shape, last, shape.rank())});
  const Value positions =
      reshape(merged_positions(op[1], shape, first), {batch, count_between(tuples, first, tuples.rank() - 1), 1});
  Ints sizes(tuples.begin(), tuples.end() - 1);
  sizes.insert(sizes.end(), shape.begin() + last, shape.end());
  return reshape(gather_along(rows, positions, 1), sizes);
}

Value scatter_tuples(const Call& op) {
  const Shape& shape = op[0].shape();
  const int64_t last = tuple_length(op, 0), width = count_between(shape, last, shape.rank());
  const int64_t count = count_between(op[1].shape(), 0, op[1].rank() - 1);
  const Value rows = reshape(op[0], {count_between(shape, 0, last), width});
  const Value positions = reshape(merged_positions(op[1], shape, 0), {count, 1});
  return reshape_like(scatter(op, rows, positions, reshape(op[2], {count, width}), 0), op[0]);
}

/// Writes new entries into a key-value cache, at a place of its own for each sample.
Value tensor_scatter(const Call& op) {
  const Value &cache = op[0], &update = op[1];
  const int64_t axis = op.axis(cache.rank(), -2);
  Value positions = along_axis(op.graph.iota({update.shape()[axis]}), axis, cache.rank());
  if (op.has_input(2)) positions = positions + along_axis(op.of_rank(2, 1), 0, cache.rank());
  if (op.choice("mode", {"linear", "circular"}) == 1) positions = remainder(positions, cache.shape()[axis]);
  return scatter_along(cache, positions, update, axis);
}

Value one_hot_values(const Call& op) {
  const int64_t depth = op.known_int(1), axis = op.axis(op[0].rank() + 1, -1);
  const Value values = reshape(op[2], {2});
  Value indices = cast(op[0], DType::I64);
  if (op.opset >= 11) indices = where(indices < 0, indices + depth, indices);
  const Value is_hot = equal(unsqueeze(indices, {axis}), along_axis(op.graph.iota({depth}), axis, indices.rank() + 1));
  return where(is_hot, slice(values, 0, {1, 2}), slice(values, 0, {0, 1}));
}

Value reverse_sequence(const Call& op) {
  const Value& x = op[0];
  const int64_t time = op.check.axis(op.integer("time_axis", 0), x.rank());
  const Value lengths = along_axis(op.of_rank(1, 1), op.check.axis(op.integer("batch_axis", 1), x.rank()), x.rank());
  const Value steps = along_axis(op.graph.iota({x.shape()[time]}), time, x.rank());
  return gather_along(x, where(steps < lengths, lengths - 1 - steps, steps), time);
}

constexpr Importer kImporters[] = {
    {"Gather", [](const Call& op) { return gather(op[0], op[1], op.axis(op[0].rank(), 0)); }, "x indices", "axis"},
    {"GatherElements", gather_elements, "x indices", "axis"},
    {"GatherND", gather_tuples, "x indices", "batch_dims"},
    {"OneHot", one_hot_values, "indices depth values", "axis"},
    {"ReverseSequence", reverse_sequence, "x lengths", "batch_axis time_axis"},
    {"Scatter", scatter_elements, "x indices updates", "axis"},
    {"ScatterElements", scatter_elements, "x indices updates", "axis reduction"},
    {"ScatterND", scatter_tuples, "x indices updates", "reduction"},
    {"TensorScatter", tensor_scatter, "cache update positions", "axis mode"},
};

}  // namespace

Importers indexing_importers() { return kImporters; }

}  // namespace cotan::onnx

// Gather and scatter. Both work along one axis; a lookup of whole rows is the case where the indices broadcast.
#include <utility>

#include "ir/bare.h"
#include "ops/bad_index.h"
#include "ops/family.h"

namespace cotan {
namespace {

/// The type of what the indices select from `x`.
TensorType selection_type(const Node& node, const TensorType& x, const TensorType& indices, const Check& check) {
  const int64_t axis = attributes<IndexAttributes>(node).axis;
  check(indices.dtype == DType::I32 || indices.dtype == DType::I64, "indices must be integers, but are {}", indices);
  check(indices.shape.rank() == x.shape.rank(), "indices {} must have the rank of {}", indices.shape, x.shape);
  const Shape shape = x.shape.with(axis, indices.shape[axis]);
  check_broadcasts(indices, shape, "the shape of the indices", check);
  return {shape, x.dtype};
}

/// For each selected element, its offset in `x`.
Ints selected_offsets(const Node& node, const Shape& x, const Tensor& indices) {
  const IndexAttributes& index = attributes<IndexAttributes>(node);
  const int64_t length = x[index.axis];
  Ints positions = indices.to_vector<int64_t>();
  for (int64_t& position : positions) {
    if (position < (index.wraps ? -length : 0) || position >= length)
      fail(ErrorKind::InvalidArgument, "{}: {}", describe_node(node), describe_bad_index(position, length));
    if (position < 0) position += length;
  }

  const Shape shape = x.with(index.axis, indices.shape()[index.axis]);
  Ints strides = strides_of(x), index_strides = strides_of(indices.shape());
  const int64_t step = std::exchange(strides[index.axis], 0);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (indices.shape()[axis] == 1) index_strides[axis] = 0;
  }
  Ints offsets = strided_offsets(shape, strides);
  const Ints index_offsets = strided_offsets(shape, index_strides);
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] += positions[index_offsets[i]] * step;
  return offsets;
}

Value gather_as(const Application& op, const Value& x, const Value& indices) {
  IndexAttributes index = op.attributes<IndexAttributes>();
  index.mode = ScatterMode::Replace;
  return emit(OpKind::Gather, {x, indices}, make_attributes(index));
}

Value scatter_as(const Application& op, const Value& x, const Value& updates, ScatterMode mode) {
  IndexAttributes index = op.attributes<IndexAttributes>();
  index.mode = mode;
  return emit(OpKind::Scatter, {x, op[1], updates}, make_attributes(index));
}

AttributesPtr along_next_axis(const Application& op) {
  IndexAttributes index = op.attributes<IndexAttributes>();
  ++index.axis;
  return make_attributes(index);
}

Values batch_gather(const Application& op, const Mapped& mapped, int64_t size) {
  if (mapped[0]) return emit_all(OpKind::Gather, {op[0], with_rank(op[1], op[0].rank())}, along_next_axis(op));
  // One longer lookup in the shared table, whose gradient is then one table too.
  const int64_t axis = op.attributes<IndexAttributes>().axis;
  const Value all = gather_as(op, op[0], merge_axes(move_axis(op[1], 0, axis), axis));
  return {move_axis(split_axis(all, axis, size, op.type().shape[axis]), axis, 0)};
}

Tensor evaluate_scatter(const Node& node, const Tensors& operands) {
  const Ints offsets = selected_offsets(node, operands[0].shape(), operands[1]);
  const ScatterMode mode = attributes<IndexAttributes>(node).mode;
  return in_wide_type(operands[0].dtype(), [&]<class T>(T) {
    std::vector<T> y = operands[0].to_vector<T>();
    const std::vector<T> updates = operands[2].to_vector<T>();
    for (size_t i = 0; i < updates.size(); ++i) {
      T& target = y[offsets[i]];
      switch (mode) {
        case ScatterMode::Replace: target = updates[i]; break;
        case ScatterMode::Add: target = plain::kAdd(target, updates[i]); break;
        case ScatterMode::Mul: target = plain::kMul(target, updates[i]); break;
        case ScatterMode::Max: target = plain::kMax(target, updates[i]); break;
        case ScatterMode::Min: target = plain::kMin(target, updates[i]); break;
      }
    }
    return store(y, node.results[0]);
  });
}

/// The derivative of a scattered product by its first factor and by each update: the product of the other factors.
/// Zeros are counted and summed apart, since they cannot be divided out.
std::pair<Value, Value> other_factors(const Application& op) {
  const auto combined = [&](ScatterMode mode, const auto& part) {
    return scatter_as(op, part(op[0]), part(op[2]), mode);
  };
  const auto nonzero = [](const Value& factor) { return where(equal(factor, 0), 1, factor); };
  const auto is_zero = [](const Value& factor) { return cast(equal(factor, 0), DType::I32); };
  const auto zero = [](const Value& factor) { return where(equal(factor, 0), factor, 0); };
  const Value product = combined(ScatterMode::Mul, nonzero);
  const Value zero_count = combined(ScatterMode::Add, is_zero), zero_sum = combined(ScatterMode::Add, zero);
  const auto without = [&](const Value& factor, const auto& at_factor) {
    const Value others = at_factor(zero_count) - is_zero(factor);
    const Value zeros = where(equal(others, 0), 1, where(equal(others, 1), at_factor(zero_sum) - zero(factor), 0));
    return at_factor(product) / nonzero(factor) * zeros;
  };
  return {without(op[0], std::identity()), without(op[2], [&](const Value& y) { return gather_as(op, y, op[1]); })};
}

/// For max and min: how much of each result comes from `x`, and from each update.
std::pair<Value, Value> winning_shares(const Application& op) {
  const Value& y = op.results[0];
  const Value kept = cast(equal(op[0], y), y.dtype());
  const Value won = cast(equal(op[2], gather_as(op, y, op[1])), y.dtype());
  const Value ties = scatter_as(op, kept, won, ScatterMode::Add);
  return {kept / ties, won / gather_as(op, ties, op[1])};
}

Value scatter_jvp(const Application& op, const Values& tangents) {
  const ScatterMode mode = op.attributes<IndexAttributes>().mode;
  if (mode == ScatterMode::Replace || mode == ScatterMode::Add) return linear_jvp(op, tangents);
  const auto [by_x, by_updates] = mode == ScatterMode::Mul ? other_factors(op) : winning_shares(op);
  const Value base = tangents[0] ? tangents[0] * by_x : full_like(op[0], 0);
  return tangents[2] ? scatter_as(op, base, tangents[2] * by_updates, ScatterMode::Add) : base;
}

Value transpose_scatter(const Application& op, const Value& cotangent, size_t operand) {
  const IndexAttributes& index = op.attributes<IndexAttributes>();
  if (index.mode == ScatterMode::Add) return operand == 0 ? cotangent : gather_as(op, cotangent, op[1]);
  if (operand == 0) return scatter_as(op, cotangent, full_like(op[2], 0), ScatterMode::Replace);
  // Only the last update to each place reaches the result.
  const Value turn = op.graph.iota(op[2].shape(), index.axis, op[1].dtype());
  const Value last = scatter_as(op, zeros(op.graph, {op[0].shape(), turn.dtype()}), turn, ScatterMode::Max);
  return where(equal(gather_as(op, last, op[1]), turn), gather_as(op, cotangent, op[1]), 0);
}

Values batch_scatter(const Application& op, const Mapped& mapped, int64_t size) {
  const Value x = with_batch(op[0], mapped[0], size);
  return emit_all(OpKind::Scatter, {x, with_rank(op[1], x.rank()), with_batch(op[2], mapped[2], size)},
                  along_next_axis(op));
}

}  // namespace

std::string describe(const IndexAttributes& index) {
  constexpr const char* kModes[] = {"", " add", " mul", " max", " min"};
  return fmt::format("axis={}{}{}", index.axis, kModes[static_cast<int>(index.mode)], index.wraps ? "" : " no_wrap");
}

Ops indexing_ops() {
  return {
      {.kind = OpKind::Gather,
       .name = "gather",
       .infer =
           [](const Node& node, const Types& operands, const Check& check) {
             check_count(operands, 2, check);
             return Types{selection_type(node, operands[0], operands[1], check)};
           },
       .evaluate =
           [](const Node& node, const Tensors& operands) {
             return take(operands[0], selected_offsets(node, operands[0].shape(), operands[1]), node.results[0].shape);
           },
       .jvp = linear_jvp,
       .transpose = [](const Application& op, const Value& cotangent,
                       size_t) { return scatter_as(op, full_like(op[0], 0), cotangent, ScatterMode::Add); },
       .batch = batch_gather},
      {.kind = OpKind::Scatter,
       .name = "scatter",
       .infer =
           [](const Node& node, const Types& operands, const Check& check) {
             check_count(operands, 3, check);
             check.has_type(operands[2], selection_type(node, operands[0], operands[1], check), "updates");
             // The result is empty, so no kernel would run to find this out.
             check(operands[0].shape.element_count() > 0 || operands[2].shape.element_count() == 0,
                   "every index is out of range for an axis of size 0");
             return Types{operands[0]};
           },
       .evaluate = evaluate_scatter,
       .jvp = scatter_jvp,
       .transpose = transpose_scatter,
       .batch = batch_scatter},
  };
}

Value as_indices(const Value& indices, const Check& check) {
  check(is_integer(indices.dtype()), "indices must be integers, but are {}", indices.type());
  if (indices.dtype() == DType::U64) return cast(minimum(indices, INT64_MAX), DType::I64);  // stays out of range
  return cast(indices, size_of(indices.dtype()) < 4 || indices.dtype() == DType::I32 ? DType::I32 : DType::I64);
}

Value gather(const Value& x, const Value& indices, int64_t axis) {
  const Check check("gather", x);
  axis = check.axis(axis, x.rank());
  const Value list = along_axis(as_indices(indices, check), axis, x.rank());
  Ints sizes = x.shape().to_vector();
  sizes.insert(sizes.erase(sizes.begin() + axis), indices.shape().begin(), indices.shape().end());
  return reshape_to(emit(OpKind::Gather, {x, list}, make_attributes(IndexAttributes{axis})), sizes);
}

Value gather_along(const Value& x, const Value& indices, int64_t axis) {
  const Check check("gather_along", x);
  axis = check.axis(axis, x.rank());
  check(indices.rank() == x.rank(), "indices {} must have the rank of {}", indices.shape(), x.shape());
  const Shape shape = broadcast_shapes(x.shape(), indices.shape().with(axis, 1), check);
  return emit(OpKind::Gather, {broadcast_to(x, shape), as_indices(indices, check)},
              make_attributes(IndexAttributes{axis}));
}

Value scatter_along(const Value& x, const Value& indices, const Value& updates, int64_t axis, ScatterMode mode) {
  const Check check("scatter_along", x);
  axis = check.axis(axis, x.rank());
  check(indices.rank() == x.rank(), "indices {} must have the rank of {}", indices.shape(), x.shape());
  const Values data = unified({x, updates}, "scatter_along");
  const Value spread = broadcast_to(data[1], x.shape().with(axis, indices.shape()[axis]));
  return emit(OpKind::Scatter, {data[0], as_indices(indices, check), spread},
              make_attributes(IndexAttributes{.axis = axis, .mode = mode}));
}

Value one_hot(const Value& indices, int64_t classes, DType dtype) {
  const Value wanted = as_indices(indices, Check("one_hot", indices));
  return cast(equal(unsqueeze(wanted, {-1}), indices.graph().iota({classes}, 0, wanted.dtype())), dtype);
}

}  // namespace cotan

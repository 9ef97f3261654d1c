// Core ML has ranks from 1 to 5. Any other node runs on merged axes between two reshapes, which then cancel in pairs.
#include <utility>

#include "backends/coreml/rewrites.h"
#include "ir/elements.h"
#include "ops/building.h"

namespace cotan::coreml {
namespace {

constexpr int kMostRank = 5;

bool fits_rank(const Shape& shape) { return shape.rank() >= 1 && shape.rank() <= kMostRank; }

/// The shape with `rank` axes, of which the first takes up the rest.
Shape merged(const Shape& shape, int rank) {
  if (shape.rank() == 0) return {1};
  if (shape.rank() <= rank) return shape;
  Ints sizes(shape.end() - rank, shape.end());
  sizes[0] = Shape(std::span(shape.begin(), shape.end() - rank + 1)).element_count();
  return sizes;
}

/// [before, axis, after]
Shape around(const Shape& shape, int64_t axis) {
  const auto [outer, length, inner] = split_at(shape, axis);
  return {outer, length, inner};
}

template <class Reshape>
Value on_reshaped(const Application& op, const Reshape& reshaped, const AttributesPtr& attributes = {}) {
  Values operands;
  for (const Value& operand : op.operands) operands.push_back(reshape_to(operand, reshaped(operand.shape())));
  return repeat(op, operands, {reshaped(op.type().shape), op.type().dtype}, attributes);
}

Value on_merged(const Application& op, int rank) {
  return on_reshaped(op, [=](const Shape& shape) { return merged(shape, rank); });
}

/// For an op along the axis that its attributes name.
template <class Fields>
Value on_axis(const Application& op) {
  Fields fields = op.attributes<Fields>();
  const int64_t axis = std::exchange(fields.axis, 1);
  return on_reshaped(op, [=](const Shape& shape) { return around(shape, axis); }, make_attributes(fields));
}

/// The attributes that apply the op's part for `axis` to the middle one of three. Nothing where it has no part.
std::optional<AttributesPtr> part_for(const Application& op, int axis) {
  if (const auto* over = find_attributes<AxesAttributes>(op.node)) {
    if (std::ranges::count(over->axes, axis) == 0) return std::nullopt;
    return make_attributes(AxesAttributes{{1}});
  }
  if (op[0].shape()[axis] == op.type().shape[axis]) return std::nullopt;
  if (const auto* range = find_attributes<SliceAttributes>(op.node)) {
    return make_attributes(SliceAttributes{{0, range->start[axis], 0}, {1, range->step[axis], 1}});
  }
  if (const auto* padding = find_attributes<PadAttributes>(op.node)) {
    return make_attributes(
        PadAttributes{{0, padding->before[axis], 0}, {0, padding->after[axis], 0}, Ints(3), padding->value});
  }
  return AttributesPtr();  // a broadcast
}

Value axis_by_axis(const Application& op) {
  Value x = op[0];
  for (int axis = 0; axis < x.rank(); ++axis) {
    const std::optional<AttributesPtr> part = part_for(op, axis);
    if (!part) continue;
    const Shape next = x.shape().with(axis, op.type().shape[axis]);
    x = reshape_to(repeat(op, {reshape_to(x, around(x.shape(), axis))}, {around(next, axis), x.dtype()}, *part), next);
  }
  return x;
}

/// Brings each run of axes that stay neighbours to its place, by a swap in rank 4.
Value run_by_run(const Application& op) {
  const Ints& order = op.attributes<TransposeAttributes>().order;
  Ints axes = all_axes(op[0].rank());
  const auto size = [&](Ints::iterator first, Ints::iterator last) {
    int64_t product = 1;
    for (; first != last; ++first) product *= op[0].shape()[*first];
    return product;
  };
  Value x = op[0];
  for (int place = 0; place < op[0].rank(); ++place) {
    const auto here = axes.begin() + place;
    const auto first = std::find(here, axes.end(), order[place]);
    if (first == here) continue;
    const auto last = std::mismatch(first, axes.end(), order.begin() + place, order.end()).first;
    x = transpose(reshape(x, {size(axes.begin(), here), size(here, first), size(first, last), -1}), {0, 2, 1, 3});
    std::rotate(here, first, last);
  }
  return x;
}

Value in_lower_rank(const Application& op) {
  if (op_of(op.node).op_class == OpClass::Elementwise) return on_merged(op, 1);
  switch (op.node.kind) {
    case OpKind::Softmax:
    case OpKind::LayerNorm: return on_merged(op, 2);
    case OpKind::MatMul: return on_merged(op, 3);
    case OpKind::CumSum:
    case OpKind::Concat: return on_axis<AxisAttributes>(op);
    case OpKind::ArgSort: return on_axis<SortAttributes>(op);
    case OpKind::Gather:
    case OpKind::Scatter: return on_axis<IndexAttributes>(op);
    case OpKind::Transpose: return run_by_run(op);
    default: return axis_by_axis(op);
  }
}

}  // namespace

Graph fit_ranks(const Graph& graph) {
  Graph fitted(graph.name());
  Rewriter rewriter(graph, fitted);
  for (const Graph::Input& input : graph.inputs()) {
    const auto& [shape, dtype] = graph.type(input.id);
    rewriter[input.id] = reshape_to(fitted.input(input.name, merged(shape, kMostRank), dtype), shape);
  }
  rewriter.run([](const Application& op, size_t) {
    const bool stays = op.operands.empty() || op.node.kind == OpKind::Reshape || fits_rank(op.type().shape);
    return stays ? Values() : Values{reshape_to(in_lower_rank(op), op.type().shape)};
  });
  for (const auto& [name, id] : graph.outputs()) {
    fitted.add_output(name, reshape_to(rewriter[id], merged(graph.type(id).shape, kMostRank)));
  }
  return fitted;
}

}  // namespace cotan::coreml

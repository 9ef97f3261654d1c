// Follows a list of positions back through views and elementwise ops, as far as what is known.
#include "transforms/streaming.h"

#include <cstring>
#include <numeric>

#include "ir/graph_state.h"
#include "ops/family.h"
#include "ops/views.h"

namespace cotan {
namespace {

/// Where each of the row-major positions of `shape` lies.
Ints placed(Ints positions, const Shape& shape, const Placement& placement) {
  Ints places(positions.size(), placement.offset);
  for (int axis = shape.rank(); axis-- > 0;) {
    const int64_t size = shape[axis], stride = placement.strides[axis];
    if (size == 1) continue;
    for (size_t i = 0; i < positions.size(); ++i) {
      places[i] += positions[i] % size * stride;
      positions[i] /= size;
    }
  }
  return places;
}

Tensor elements_at(const Graph& graph, ValueId value, const Ints& positions);

Tensor joined_elements_at(const Graph& graph, const Node& concat, const Ints& positions) {
  const auto& [shape, dtype] = concat.results[0];
  const int64_t axis = attributes<AxisAttributes>(concat).axis;
  const AxisSplit sizes = split_at(shape, axis);
  const int64_t line = sizes.length * sizes.inner;
  Tensor result = Tensor::empty({std::ssize(positions)}, dtype);
  int64_t start = 0;
  for (const ValueId part : concat.operands) {
    const int64_t width = graph.type(part).shape[axis] * sizes.inner;
    Ints inside, slots;
    for (int64_t slot = 0; slot < std::ssize(positions); ++slot) {
      const int64_t along = positions[slot] % line - start;
      if (along < 0 || along >= width) continue;
      inside.push_back(positions[slot] / line * width + along);
      slots.push_back(slot);
    }
    if (!slots.empty()) put(result, slots, elements_at(graph, part, inside));
    start += width;
  }
  return result;
}

Tensor elements_at(const Graph& graph, ValueId value, const Ints& positions) {
  const Node& node = graph.nodes()[value.node];
  const auto& [shape, dtype] = graph.type(value);
  const TensorType type{{std::ssize(positions)}, dtype};
  const auto& known = state_of(graph).known;
  if (const auto found = known.find(value.node); found != known.end())
    return take(found->second[value.result], positions, type.shape);

  if (node.kind == OpKind::Concat) return joined_elements_at(graph, node, positions);
  if (node.kind == OpKind::Reshape) return elements_at(graph, node.operands[0], positions);
  if (node.kind == OpKind::Iota) {
    Placement coordinate{Ints(shape.rank())};
    coordinate.strides[attributes<AxisAttributes>(node).axis] = 1;
    return store(placed(positions, shape, coordinate), type);
  }
  if (op_of(node).op_class == OpClass::View) {
    const ValueId viewed = node.operands[0];
    return elements_at(graph, viewed, placed(positions, shape, placement_of(node, graph.type(viewed).shape)));
  }
  Tensors operands;
  for (const ValueId operand : node.operands) operands.push_back(elements_at(graph, operand, positions));
  return evaluate({node.kind, {}, {type}, node.name, node.attributes}, operands)[0];
}

}  // namespace

bool can_stream(const Graph& graph, const Node& node) {
  const auto has_result_shape = [&](ValueId operand) { return graph.type(operand).shape == node.results[0].shape; };
  switch (op_of(node).op_class) {
    case OpClass::Source: return node.kind == OpKind::Fill || node.kind == OpKind::Iota;
    case OpClass::View: return true;
    case OpClass::Elementwise: return std::ranges::all_of(node.operands, has_result_shape);
    default: return node.kind == OpKind::Concat;
  }
}

Tensor stream(const Graph& graph, ValueId value, int64_t begin, int64_t end) {
  Ints positions(end - begin);
  std::iota(positions.begin(), positions.end(), begin);
  return elements_at(graph, value, positions);
}

Tensor stream_whole(const Graph& graph, ValueId value) {
  const auto& [shape, dtype] = graph.type(value);
  Tensor whole = Tensor::empty(shape, dtype);
  for (int64_t begin = 0; begin < shape.element_count(); begin += kStreamedElements) {
    const Tensor piece = stream(graph, value, begin, std::min(shape.element_count(), begin + kStreamedElements));
    std::memcpy(static_cast<char*>(whole.mutable_raw()) + begin * size_of(dtype), piece.raw(), piece.byte_count());
  }
  return whole;
}

}  // namespace cotan

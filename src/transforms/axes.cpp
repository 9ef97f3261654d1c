// Where each op takes the axes of its operands.
#include "transforms/axes.h"

#include "ops/building.h"
#include "ops/fourier.h"
#include "ops/linear_algebra.h"
#include "ops/recurrent.h"

namespace cotan {
namespace {

using enum AxisFlow::Link;
using Flows = std::vector<AxisFlow>;

/// Every axis stays where it is, and is aligned if it keeps its size.
Flows in_place(const Shape& from, const Shape& to) {
  if (from.rank() != to.rank()) return Flows(from.rank());
  Flows flows;
  for (int64_t axis = 0; axis < from.rank(); ++axis) flows.push_back({from[axis] == to[axis] ? Aligned : Mixed, axis});
  return flows;
}

Flows with_link(Flows flows, const Ints& axes, AxisFlow::Link link) {
  for (const int64_t axis : axes) {
    if (axis < 0 || axis >= std::ssize(flows) || flows[axis].link == Lost) continue;
    flows[axis] = {link, link == Lost ? -1 : axis};
  }
  return flows;
}

Ints axes_from(int64_t first, const Shape& shape) {
  Ints axes;
  for (int64_t axis = first; axis < shape.rank(); ++axis) axes.push_back(axis);
  return axes;
}

Flows through_transpose(const Node& node) {
  Flows flows;
  for (const int64_t axis : inverse_order(attributes<TransposeAttributes>(node).order))
    flows.push_back({Aligned, axis});
  return flows;
}

/// The masks are [B, H, queries, keys], and the rest [B, S, H, D].
Flows through_attention(const Node& node, size_t operand, const Shape& shape, Flows flows) {
  const auto& attention = attributes<AttentionAttributes>(node);
  if (flows.size() != 4) return flows;
  if (operand >= attention.mask_operand() && operand < attention.key_operand()) {
    return {flows[0], {shape[1] == node.results[0].shape[2] ? Aligned : Mixed, 2}, {}, {}};
  }
  if (node.kind == OpKind::AttentionBackward) return with_link(flows, {1, 3}, Mixed);
  if (operand == 1) return with_link(flows, {1, 3}, Lost);
  const bool is_query = operand == 0;
  return with_link(with_link(flows, {is_query ? 1 : 3}, Mixed), {is_query ? 3 : 1}, Lost);
}

/// The rows are on the second axis of the inputs, the first state and the result.
Flows through_recurrent(size_t operand, Flows lost) {
  if (operand == 0) return {{Mixed, 0}, {Aligned, 1}, {Mixed, 2}, {Mixed, 3}};
  if (operand == kRecurrentInitial) return {{}, {Aligned, 1}, {}, {}};
  return operand == lengths_operand(OpKind::Recurrent) ? Flows{{Aligned, 1}} : std::move(lost);
}

Flows through_fourier(const Node& node, Flows flows) {
  const int64_t along = std::ssize(flows) - (attributes<FourierAttributes>(node).reads_reals() ? 1 : 2);
  for (int64_t axis = 0; axis <= along; ++axis) flows[axis] = {axis < along ? Aligned : Mixed, axis};
  return flows;
}

/// Only the axes in front of the matrices are kept.
Flows through_matrices(const Graph& graph, const Node& node, Flows flows) {
  for (int64_t axis = 0; axis + 2 < graph.type(node.operands[0]).shape.rank(); ++axis) flows[axis] = {Aligned, axis};
  return flows;
}

}  // namespace

Flows flow_of(const Graph& graph, const Node& node, size_t operand) {
  const Shape& shape = graph.type(node.operands[operand]).shape;
  const int64_t last = shape.rank() - 1;
  Flows lost(shape.rank());
  Flows kept = in_place(shape, node.results[0].shape);
  if (op_of(node).op_class == OpClass::Elementwise) return kept;
  if (op_of(node).op_class == OpClass::Reduction) return with_link(kept, attributes<AxesAttributes>(node).axes, Lost);
  if (is_linear_algebra(node.kind)) return through_matrices(graph, node, lost);
  switch (node.kind) {
    case OpKind::Broadcast:
    case OpKind::Slice:
    case OpKind::Pad:  // whatever these do to an axis changes its size
    case OpKind::Quantize:
    case OpKind::Dequantize:
    case OpKind::StraightThrough: return kept;
    case OpKind::StopGradient:
    case OpKind::Barrier:
    case OpKind::CustomGradient: return operand == 0 ? kept : lost;
    case OpKind::Transpose: return through_transpose(node);
    case OpKind::Reverse: return with_link(kept, attributes<AxesAttributes>(node).axes, Mixed);
    case OpKind::ArgMax:
    case OpKind::ArgMin: return with_link(kept, {attributes<AxisAttributes>(node).axis}, Lost);
    case OpKind::CumSum:
    case OpKind::Concat: return with_link(kept, {attributes<AxisAttributes>(node).axis}, Mixed);
    case OpKind::ArgSort: return with_link(kept, {attributes<SortAttributes>(node).axis}, Mixed);
    case OpKind::Gather:
      return operand == 1 ? kept : with_link(kept, {attributes<IndexAttributes>(node).axis}, Indexed);
    case OpKind::Scatter: return with_link(kept, {attributes<IndexAttributes>(node).axis}, operand == 0 ? Mixed : Lost);
    case OpKind::MatMul:
    case OpKind::IntegerMatMul: return with_link(kept, {operand % 2 == 0 ? last : last - 1}, Lost);
    case OpKind::QuantizedMatMul:
    case OpKind::QuantizedMatMulBackward: return operand == 0 ? with_link(kept, {last}, Lost) : lost;
    case OpKind::TreeEnsemble: return with_link(kept, {last}, Lost);
    case OpKind::QuantizedGather: return operand == 0 ? Flows{{Aligned, 0}} : lost;
    case OpKind::Conv:
    case OpKind::ConvBackwardInput:
    case OpKind::IntegerConv:
      if (operand > 0) return lost;
      return with_link(with_link(kept, axes_from(1, shape), Mixed), {attributes<WindowAttributes>(node).channel_axis()},
                       Lost);
    case OpKind::WindowSum:
    case OpKind::WindowArgMax:
    case OpKind::MaxPool:
    case OpKind::MaxPoolBackward:
    case OpKind::GroupNorm:
    case OpKind::GroupNormBackward: return with_link(kept, axes_from(1, shape), Mixed);
    case OpKind::DynamicQuantize:
    case OpKind::BatchNorm:
    case OpKind::BatchNormBackward: return with_link(kept, axes_from(0, shape), Mixed);
    case OpKind::Softmax:
    case OpKind::SoftmaxBackward:
    case OpKind::LayerNorm:
    case OpKind::LayerNormBackward:
    case OpKind::RmsNorm:
    case OpKind::RmsNormBackward:
    case OpKind::AdaLayerNorm:
    case OpKind::AdaLayerNormBackward:
    case OpKind::Rotary: return with_link(kept, {last}, Mixed);
    case OpKind::SoftmaxCrossEntropy:
    case OpKind::SoftmaxCrossEntropyBackward: return last == 0 ? Flows{{Aligned, 0}} : Flows{{Aligned, 0}, {}};
    case OpKind::LinearCrossEntropy:
      if (operand == 0) return {{Aligned, 0}, {}};
      return operand == 1 ? kept : lost;
    case OpKind::Attention:
    case OpKind::AttentionBackward: return through_attention(node, operand, shape, kept);
    case OpKind::Fourier: return through_fourier(node, lost);
    case OpKind::Recurrent: return through_recurrent(operand, lost);
    default: return lost;
  }
}

bool is_batch_name(const Dim& dim) {
  std::string name = dim.name;
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name.find("batch") != std::string::npos;
}

std::vector<bool> input_dependent_nodes(const Graph& graph) {
  std::vector<bool> depends;
  for (const Node& node : graph.nodes()) {
    const auto flagged = [&](ValueId id) { return depends[id.node]; };
    depends.push_back(node.kind == OpKind::Input || std::any_of(node.operands.begin(), node.operands.end(), flagged));
  }
  return depends;
}

std::vector<bool> nodes_behind(const Graph& graph, const std::vector<ValueId>& values) {
  std::vector<bool> is_read(graph.nodes().size());
  for (const ValueId value : values) is_read[value.node] = true;
  for (size_t index = is_read.size(); index-- > 0;) {
    if (!is_read[index]) continue;
    for (const ValueId operand : graph.nodes()[index].operands) is_read[operand.node] = true;
  }
  return is_read;
}

}  // namespace cotan

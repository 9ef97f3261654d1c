// Has attention's backward op add up a bias's gradient in f32, joins its gradients, and takes prompts to the tensor
// cores.
#include "backends/cuda/rewrites.h"
#include "compiler/widened.h"
#include "ops/building.h"
#include "ops/cached_attention.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

Values with_f32_bias(Application op, uint32_t node, const ValueMap<int>& uses) {
  const auto& options = op.attributes<AttentionAttributes>();
  if (!options.has_bias || uses[{node, 3}] == 0) return {};
  op.operands[options.bias_operand()] = cast(op[options.bias_operand()], DType::F32);
  Values gradients = emit_all(op.node.kind, op.operands, op.node.attributes);
  gradients[3] = cast(gradients[3], op.node.results[3].dtype);
  return gradients;
}

/// The gradient of a fused projection joins dq, dk and dv, which attention can write side by side in the first place.
Values with_joined_gradients(const Application& op, const Graph& source, const ValueMap<int>& uses) {
  if (op.operands.size() != 3 || op.attributes<AxisAttributes>().axis != 2) return {};
  const auto unshaped = [](const Graph& graph, ValueId id) {
    return graph.nodes()[id.node].kind == OpKind::Reshape ? graph.nodes()[id.node].operands[0] : id;
  };
  const uint32_t producer = unshaped(op.graph, op[0].id()).node;
  Node backward = op.graph.nodes()[producer];
  if (backward.kind != OpKind::AttentionBackward) return {};
  const uint32_t original = unshaped(source, op.node.operands[0]).node;
  if (backward.results.size() > 3 && uses[{original, 3}] > 0) return {};  // the bias's gradient is wanted
  const Shape dq = backward.results[0].shape;
  if (op.type().shape[0] != dq[0] || op.type().shape[1] != dq[1]) return {};
  int64_t heads = 0;
  for (uint32_t index = 0; index < 3; ++index) {
    const Shape& shape = backward.results[index].shape;
    const ValueId part = op.node.operands[index];
    if (unshaped(op.graph, op[index].id()) != ValueId{producer, index} || shape.with(2, 0) != dq.with(2, 0) ||
        uses[part] > 1 || uses[unshaped(source, part)] > 1)
      return {};
    heads += shape[2];
  }
  backward.kind = OpKind::BackendOp;
  backward.results = {{dq.with(2, heads), op.type().dtype}};
  return {reshape_to(append(op.graph, std::move(backward))[0], op.type().shape)};
}

/// A mixed policy leaves this op as it is written. Its tiles can use the tensor cores if all are of the cache's type.
Values in_type_of_cache(Application op) {
  const DType half = op[kCache].dtype(), written = op[kQueries].dtype();
  if (op[kQueries].shape()[1] == 1 || size_of(half) >= size_of(written)) return {};
  for (const size_t operand : {kQueries, kKeys, kValues})
    op.operands[operand] = cast(before_widening(op[operand]), half);
  const Values results = emit_all(op.node.kind, op.operands, op.node.attributes);
  return {results[0], cast(results[1], written)};
}

}  // namespace

Graph fit_attention(Graph graph, bool is_mixed) {
  const auto has = [&](OpKind kind) { return std::ranges::count(graph.nodes(), kind, &Node::kind) > 0; };
  if (!has(OpKind::AttentionBackward) && !(is_mixed && has(OpKind::CachedAttention))) return graph;
  const ValueMap<int> uses = count_uses(graph);
  return rewrite(graph, [&](const Application& op, size_t node) -> Values {
    switch (op.node.kind) {
      case OpKind::Concat: return with_joined_gradients(op, graph, uses);
      case OpKind::AttentionBackward: return with_f32_bias(op, static_cast<uint32_t>(node), uses);
      case OpKind::CachedAttention: return is_mixed ? in_type_of_cache(op) : Values();
      default: return {};
    }
  });
}

}  // namespace cotan::cuda

// Forward mode, and the Hessian-vector product that is forward over reverse.
#include <unordered_set>

#include "ops/building.h"
#include "ops/quantized.h"
#include "ops/rewrite.h"
#include "transforms/differentiate.h"
#include "transforms/passes.h"
#include "transforms/transformable.h"

namespace cotan {
namespace {

bool is_quantized_product(const Node& node) {
  return node.kind == OpKind::QuantizedMatMul || node.kind == OpKind::QuantizedMatMulBackward;
}

/// Decomposes the composites that depend on `wrt`. The rest keep their fast kernels, and so do products with fixed
/// quantized weights, which are their own derivatives.
Graph expose_primitives(const Graph& graph, const Names& wrt) {
  std::vector<bool> depends(graph.nodes().size());
  for (const Value& source : differentiable_sources(graph, wrt)) depends[source.id().node] = true;
  const auto varies = [&](ValueId operand) { return depends[operand.node]; };
  std::unordered_set<const Node*> whole;
  for (size_t index = 0; index < depends.size(); ++index) {
    const Node& node = graph.nodes()[index];
    for (const ValueId operand : node.operands) depends[index] = depends[index] || depends[operand.node];
    const bool is_linear =
        is_quantized_product(node) && std::none_of(node.operands.begin() + 1, node.operands.end(), varies);
    if (!depends[index] || is_linear) whole.insert(&node);
  }
  return decompose(graph, [&](const Graph&, const Node& node) {
    return node.kind == OpKind::CustomGradient || whole.contains(&node);
  });
}

/// The user's rule is linear in its cotangent, so its own transpose is the forward derivative.
Value custom_tangent(const Application& op, const Values& tangents) {
  const Value placeholder = full_like(op[0], 0);
  const Values gradients = op_of(op.node).backward(op, placeholder);
  Value tangent;
  for (size_t i = 1; i < tangents.size(); ++i) {
    if (tangents[i]) tangent = add_optional(tangent, append_gradients(gradients[i], tangents[i], {placeholder})[0]);
  }
  return tangent;
}

Value tangent_of(const Application& op, const Values& tangents) {
  if (op.node.kind == OpKind::CustomGradient) return custom_tangent(op, tangents);
  if (!is_quantized_product(op.node)) return op_of(op.node).jvp(op, tangents);
  Application linear = op;
  linear.operands[0] = tangents[0];
  return copy_node(linear)[0];
}

/// Adds tangent inputs for `wrt`, and tangent outputs for the float outputs from `first_output` on.
Graph push_forward(const Graph& graph, const Names& wrt, size_t first_output) {
  Graph result = expose_primitives(transformable(graph), wrt);
  forbid_rounding(result);
  ValueMap<Value> tangents(result);
  const auto end = static_cast<uint32_t>(result.nodes().size());
  for (const Value& source : differentiable_sources(result, wrt)) {
    const std::string& name = source.node().name;
    require(!tangents[source.id()], "\"{}\" is listed twice", name);
    tangents[source.id()] = result.input(fresh_name(result, "tangent", "." + name), source.shape(), source.dtype());
  }

  for (uint32_t index = 0; index < end; ++index) {
    const Node& node = result.nodes()[index];
    Values given;
    for (const ValueId operand : node.operands) given.push_back(tangents[operand]);
    const bool varies = std::any_of(given.begin(), given.end(), [](const Value& tangent) { return bool(tangent); });
    if (!varies || !is_float(node.results[0].dtype)) continue;
    const NameScope scope(result, node.name);
    const Application op{result, node, values_of(node.operands, result), {result.value({index, 0})}};
    tangents[{index, 0}] = tangent_of(op, given);
  }

  for (size_t i = first_output; i < graph.outputs().size(); ++i) {
    const auto [name, id] = result.outputs()[i];
    if (!is_float(result.type(id).dtype)) continue;
    const Value tangent = tangents[id] ? tangents[id] : zeros(result, result.type(id));
    result.add_output(fresh_name(result, "tangent", "." + name), tangent);
  }
  return remove_dead_nodes(std::move(result));
}

}  // namespace

Graph jvp(const Graph& graph, const Names& wrt) { return push_forward(graph, wrt, 0); }

Graph hvp(const Graph& graph, const Names& wrt, const GradOptions& options) {
  return push_forward(grad_with_loss(graph, wrt, options), wrt, graph.outputs().size());
}

}  // namespace cotan

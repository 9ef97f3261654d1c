// Forward mode, and the Hessian-vector product that is forward over reverse.
#include <unordered_set>

#include "ops/building.h"
#include "ops/quantized.h"
#include "ops/rewrite.h"
#include "transforms/differentiate.h"
#include "transforms/loops/rules.h"
#include "transforms/passes.h"
#include "transforms/transformable.h"

namespace cotan {
namespace {

bool is_quantized_product(const Node& node) {
  return node.kind == OpKind::QuantizedMatMul || node.kind == OpKind::QuantizedMatMulBackward;
}

/// Decomposes the composites that depend on `varying`. The rest keep their fast kernels, and so do linear ones and
/// products with fixed quantized weights, which are their own derivatives.
Graph expose_primitives(const Graph& graph, const Values& varying) {
  std::vector<bool> depends(graph.nodes().size());
  for (const Value& source : varying) depends[source.id().node] = true;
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
    return node.kind == OpKind::CustomGradient || op_of(node).jvp || whole.contains(&node);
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

/// Copies the nodes, each followed by its tangent. Those of the inputs and parameters are set already.
void copy_with_tangents(Rewriter& rewriter, ValueMap<Value>& tangents) {
  rewriter.run([&](Application op, size_t index) -> Values {
    Values given;
    for (const ValueId operand : op.node.operands) given.push_back(tangents[operand]);
    if (!has_any(flags_of(given))) return {};
    const auto node = static_cast<uint32_t>(index);
    if (has_bodies(op.node)) {
      Duals results = push_through_bodies(op, given);
      for (uint32_t i = 0; i < results.tangents.size(); ++i) tangents[{node, i}] = results.tangents[i];
      return std::move(results.primals);
    }
    op.results = copy_node(op);
    if (const auto jvp_all = op_of(op.node).jvp_all) {
      for (uint32_t result = 0; const Value& tangent : jvp_all(op, given)) tangents[{node, result++}] = tangent;
    } else if (is_float(op.type().dtype)) {
      tangents[{node, 0}] = tangent_of(op, given);
    }
    return op.results;
  });
}

/// Adds tangent inputs for `wrt`, and tangent outputs for the float outputs from `first_output` on.
Graph with_tangents(const Graph& graph, const Names& wrt, size_t first_output) {
  Graph source = transformable(graph);
  source = expose_primitives(source, differentiable_sources(source, wrt));
  forbid_rounding(source);
  Graph result(graph.name());
  Rewriter rewriter(source, result);
  rewriter.copy_declarations();
  ValueMap<Value> tangents(source);
  for (const Value& varying : differentiable_sources(source, wrt)) {
    const std::string& name = varying.node().name;
    require(!tangents[varying.id()], "\"{}\" is listed twice", name);
    const std::string tangent = fresh_name(source, "tangent", "." + name);
    source.input(tangent, varying.shape(), varying.dtype());  // takes the name
    tangents[varying.id()] = result.input(tangent, varying.shape(), varying.dtype());
  }
  copy_with_tangents(rewriter, tangents);
  rewriter.finish();

  for (const auto& [name, id] : std::span(source.outputs()).subspan(first_output)) {
    if (!is_float(source.type(id).dtype)) continue;
    const Value tangent = tangents[id] ? tangents[id] : zeros(result, source.type(id));
    result.add_output(fresh_name(result, "tangent", "." + name), tangent);
  }
  return remove_dead_nodes(std::move(result));
}

}  // namespace

Duals push_forward(const Graph& body, Graph& target, const Duals& arguments) {
  Values varying;
  for (size_t i = 0; i < body.inputs().size(); ++i)
    if (arguments.tangents[i]) varying.push_back(body.value(body.inputs()[i].id));
  const Graph source = expose_primitives(body, varying);
  Rewriter rewriter(source, target);
  ValueMap<Value> tangents(source);
  for (size_t i = 0; i < source.inputs().size(); ++i) {
    rewriter[source.inputs()[i].id] = arguments.primals[i];
    tangents[source.inputs()[i].id] = arguments.tangents[i];
  }
  copy_with_tangents(rewriter, tangents);
  Duals outputs{rewriter.outputs()};
  for (const Graph::Output& output : source.outputs()) outputs.tangents.push_back(tangents[output.id]);
  return outputs;
}

Graph jvp(const Graph& graph, const Names& wrt) { return with_tangents(graph, wrt, 0); }

Graph hvp(const Graph& graph, const Names& wrt, const GradOptions& options) {
  return with_tangents(grad_with_loss(graph, wrt, options), wrt, graph.outputs().size());
}

}  // namespace cotan

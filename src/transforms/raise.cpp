// Raising: copies a graph node by node, and offers each copy to the raisers. They build on each other's results, so
// that a norm is found first and takes its weights later, and a spelled-out softmax can end up within attention.
#include "ops/bodies.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"
#include "transforms/raise_decoding.h"
#include "transforms/raise_masks.h"
#include "transforms/statistics.h"

namespace cotan {
namespace {

using Raiser = Value (*)(const Value& root, const Uses& uses);

/// The raisers whose patterns can end in a node of that kind.
ShortList<Raiser, 4> raisers_for(OpKind kind) {
  switch (kind) {
    case OpKind::Mul: return {raise_activation, raise_norm, raise_norm_weights, raise_softmax};
    case OpKind::Div: return {raise_activation, raise_norm, raise_softmax};
    case OpKind::Add: return {raise_norm_weights, raise_adaptive_norm, raise_rotary};
    case OpKind::Concat:
    case OpKind::Reshape: return {raise_rotary};
    case OpKind::MatMul:
    case OpKind::Gather: return {raise_decoding};
    default: return {};
  }
}

Value raise_node(const Value& root, const Uses& uses, CausalMasks& masks) {
  for (const Raiser raiser : raisers_for(root.node().kind)) {
    if (Value composite = raiser(root, uses)) return composite;
  }
  return is(root, OpKind::MatMul) ? raise_attention(root, uses, masks) : Value();
}

Graph raise_composites(Graph graph) {
  const ValueMap<int> counts = count_uses(graph);
  Uses uses;
  CausalMasks masks;
  bool has_changed = false;
  const Graph raised = rewrite(graph, [&](const Application& op, size_t index) {
    Values results = copy_node(op);
    const int count = counts[{static_cast<uint32_t>(index), 0}];
    uses.set(results[0], count);
    if (!is_float(op.type().dtype) || op.type().shape.element_count() == 0) return results;
    const Value composite = raise_node(results[0], uses, masks);
    if (!composite) return results;
    uses.set(composite, count);
    // Its maximum no longer counts among the readers of the scores, which would keep them out of attention.
    if (is(composite, OpKind::Softmax)) uses.set(operand(composite), uses.of(operand(composite)) - 1);
    has_changed = true;
    return Values{composite};
  });
  return has_changed ? simplify(raised) : std::move(graph);
}

}  // namespace

Graph raise(Graph graph) {
  graph = raise_composites(with_bodies(std::move(graph), [](const Graph& body) { return raise(body); }));
  const std::optional<Graph> steady = steady_statistics(graph);
  return steady ? simplify(*steady) : std::move(graph);
}

}  // namespace cotan

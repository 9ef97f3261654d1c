// The backward op of an activation after a batch or group norm shares a kernel with that of the norm, which reads the
// norm's input anyway. So it normalises that again, and the activation's own input need be neither kept nor read.
#include "backends/cuda/rewrites.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

bool is_activation_backward(const Node& node) {
  return node.kind == OpKind::ReluBackward || node.kind == OpKind::ActivationBackward;
}

/// The norm whose result a backward op reads, perhaps through a relu.
const Node* norm_behind(const Graph& graph, OpKind backward, ValueId read) {
  if (backward == OpKind::ReluBackward && graph.nodes()[read.node].kind == OpKind::Relu)
    read = graph.nodes()[read.node].operands[0];
  const Node& norm = graph.nodes()[read.node];
  return read == ValueId{read.node, 0} && (norm.kind == OpKind::BatchNorm || norm.kind == OpKind::GroupNorm) ? &norm
                                                                                                             : nullptr;
}

}  // namespace

Graph fit_normed_activations(Graph graph) {
  if (std::ranges::none_of(graph.nodes(), is_activation_backward)) return graph;
  return rewrite(graph, [](Application op, size_t) -> Values {
    if (!is_activation_backward(op.node)) return {};
    const Node* norm = norm_behind(op.graph, op.node.kind, op[0].id());
    if (!norm) return {};
    op.operands[0] = append(op.graph, Node(*norm))[0];
    return copy_node(op);
  });
}

}  // namespace cotan::cuda

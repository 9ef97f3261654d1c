// Replacing composites by their decompositions.
#include "cotan/transforms.h"
#include "ops/bodies.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

/// `keep` decides for the graph's own nodes, and `keep_inner` for those inside decompositions.
RewriteRule expanding_rule(const Graph& source, const KeepWhole& keep, const KeepWhole& keep_inner) {
  return [&](const Application& op, size_t /*index*/) -> Values {
    if (!op_of(op.node).is_composite() || keep(source, op.node)) return {};
    const Graph body = decomposition_of(op.node, operand_types(source, op.node));
    return inline_graph(body, op.graph, op.operands, expanding_rule(body, keep_inner, keep_inner));
  };
}

}  // namespace

Graph decompose(const Graph& graph, const KeepWhole& keep) { return rewrite(graph, expanding_rule(graph, keep, keep)); }

Graph decompose_backward_ops_except(const Graph& graph, const std::vector<OpKind>& keep) {
  const KeepWhole is_listed = [&](const Graph&, const Node& node) {
    return std::find(keep.begin(), keep.end(), node.kind) != keep.end();
  };
  const KeepWhole stays = [&](const Graph& owner, const Node& node) {
    return !op_of(node).is_backward || is_listed(owner, node);
  };
  return with_bodies(remove_dead_nodes(rewrite(graph, expanding_rule(graph, stays, is_listed))),
                     [&](const Graph& body) { return decompose_backward_ops_except(body, keep); });
}

}  // namespace cotan

// Finds the readers of frozen weights that are cast from 16 bits.
#include "codegen/narrow_weights.h"

#include "compiler/hoisting.h"
#include "compiler/widened.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

constexpr int64_t kSmallElements = 16384;  // a wider copy of so few costs less than any kernel that avoids it

}  // namespace

Value matmul_to_f32(const Value& left, const Value& right) {
  return append(left.graph(), {.kind = OpKind::MatMul,
                               .operands = {left.id(), right.id()},
                               .results = {{{left.shape()[0], right.shape()[1]}, DType::F32}}})[0];
}

Graph keep_weights_narrow(Graph graph, const NarrowProduct& multiply) {
  const std::vector<bool> frozen = frozen_nodes(graph);
  const auto reads_narrow_weights = [&](const Node& node) {
    const bool is_product = node.kind == OpKind::MatMul && node.results[0].shape.rank() == 2;
    if (!is_product && node.kind != OpKind::Gather) return false;
    const ValueId weights = node.operands[is_product], other = node.operands[!is_product];
    return frozen[weights.node] && !frozen[other.node] && is_widened(graph, weights) &&
           graph.type(weights).shape.element_count() > kSmallElements && node.results[0].shape.element_count() > 0;
  };
  if (std::ranges::none_of(graph.nodes(), reads_narrow_weights)) return graph;
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!reads_narrow_weights(op.node)) return {};
    return {op.node.kind == OpKind::Gather ? move_before_widening(op) : multiply(op[0], before_widening(op[1]))};
  }));
}

}  // namespace cotan

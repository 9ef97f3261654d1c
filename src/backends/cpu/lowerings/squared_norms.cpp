// sum(x * x) becomes a step whose result is one number. Such a step is scheduled as soon as x is there, and so still in
// cache, where the pieces of a long reduction wait for their turn.
#include "backends/cpu/lowerings/squared_norms.h"

#include "backends/cpu/calls.h"
#include "backends/cpu/kernels/adam.h"
#include "backends/cpu/lowerings/families.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

// A shorter sum is one row of a fused kernel, which what follows it can join.
constexpr int64_t kFewestElements = 1 << 14;

/// The same elements, before they were put in another shape or order.
Value before_rearranging(Value x) {
  while (x.node().kind == OpKind::Reshape || x.node().kind == OpKind::Transpose)
    x = x.graph().value(x.node().operands[0]);
  return x;
}

/// The x of such a sum, if a call leaves it in memory. Elementwise work does better to take the sum along.
Value squared_in(const Graph& graph, const Node& sum) {
  if (sum.kind != OpKind::ReduceSum || sum.results[0].dtype != DType::F32 || result_shape(sum).element_count() != 1)
    return {};
  const Node& square = before_rearranging(graph.value(sum.operands[0])).node();
  if (square.kind != OpKind::Mul || square.operands[0] != square.operands[1]) return {};
  const Value x = graph.value(square.operands[0]);
  if (x.shape().element_count() < kFewestElements) return {};
  return find_direct_lowering(graph, before_rearranging(x).node()) ? x : Value();
}

Routine lower_squared_norm(const Site& site) {
  return {"squared norm", squared_norm_scratch_bytes(site.threads),
          [count = site.operands[0].shape.element_count(), threads = site.threads](const Invocation& run) {
            *run.result() = squared_norm(run.operand(0), count, run.scratch, threads);
          }};
}

}  // namespace

Graph merge_squared_norms(Graph graph) {
  const auto is_norm = [&](const Node& node) { return static_cast<bool>(squared_in(graph, node)); };
  if (std::ranges::none_of(graph.nodes(), is_norm)) return graph;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!is_norm(op.node)) return {};
    const Value x = before_rearranging(op.graph.value(before_rearranging(op[0]).node().operands[0]));
    return emit_step("squared norm", {.lower = lower_squared_norm}, {x}, op.node.results);
  });
}

}  // namespace cotan::cpu

// Readies a graph for a transform.
#include "transforms/transformable.h"

#include "ops/bodies.h"
#include "ops/open_sizes.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

/// Exporters clear attention's fully masked rows with where(isnan(p), 0, p). Their gradient is NaN unless the pattern
/// is raised, or as here the softmax that is kept never sees those rows.
Values guard_masked_rows(const Application& op, size_t /*index*/) {
  if (op.node.kind != OpKind::Select) return {};
  const Value test = skip(OpKind::Not, op[0]);
  const size_t side = is(op[0], OpKind::Not) ? 2 : 1;
  const Value& kept = op[side];
  if (!is(kept, OpKind::Softmax) || !is(test, OpKind::Equal)) return {};
  if (!is_same(operand(test, 0), kept) || !is_same(operand(test, 1), kept)) return {};
  return {where(test, softmax(where(test, operand(kept), 0)), op[3 - side])};
}

}  // namespace

Graph transformable(const Graph& graph) {
  return sizes_are_open() ? with_bodies(rewrite(graph, guard_masked_rows), transformable) : raise(simplify(graph));
}

}  // namespace cotan

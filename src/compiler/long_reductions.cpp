// A kernel gives each row to one thread, or one group of them. So a few long rows become many short ones, and then a
// second reduction of their results. That also keeps long sums accurate.
#include "compiler/formulas.h"
#include "compiler/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

// A piece fits L1 on a CPU, and gives a GPU's group of threads a few vectors each.
constexpr int64_t kLongestPiece = 2048, kShortestPiece = 128;
// Rows that are shorter or more than these are better left whole, where what follows can join their kernel.
constexpr int64_t kLongRow = 16384, kFewRows = 32;
// However many there are, rows of this length leave the cache between the passes over them.
constexpr int64_t kHugeRow = 1 << 18;

/// The length of the pieces to cut a reduction's rows into, or 0 to leave it.
int64_t piece_length(const Graph& graph, const Node& node, LongTotals totals) {
  if (op_of(node).op_class != OpClass::Reduction) return 0;
  if (totals == LongTotals::Kept && is_long_total(graph, node)) return 0;
  const Shape &from = graph.type(node.operands[0]).shape, &to = node.results[0].shape;
  int64_t length = 1;
  for (int axis = to.rank() - 1; axis >= 0 && to[axis] == 1; --axis) length *= from[axis];
  const int64_t rows = to.element_count();
  if (rows == 0 || rows * length != from.element_count() || length < (rows < kFewRows ? kLongRow : kHugeRow)) return 0;
  // Whole vectors, if the length allows.
  for (const int64_t step : {kShortestPiece, int64_t{1}})
    for (int64_t piece = kLongestPiece; piece >= kShortestPiece; piece -= step)
      if (length % piece == 0) return piece;
  return 0;
}

}  // namespace

Graph split_long_reductions(Graph graph, LongTotals totals) {
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) { return piece_length(graph, node, totals) > 0; }))
    return graph;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    const int64_t piece = piece_length(graph, op.node, totals);
    if (piece == 0) return {};
    const auto reduce_rows = [&](const Value& x, const Ints& matrix) {
      return emit(op.node.kind, {reshape(x, matrix)}, make_attributes(AxesAttributes{{1}}));
    };
    const auto& [shape, dtype] = op.type();
    const Value pieces = reduce_rows(is_float(dtype) ? widen(op[0]) : op[0], {-1, piece});
    return {cast(reshape_to(reduce_rows(pieces, {shape.element_count(), -1}), shape), dtype)};
  });
}

}  // namespace cotan

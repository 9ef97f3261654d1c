// sum(gather(table, rows) * weights) as one step, which copies no row.
#include "backends/cpu/lowerings/weighted_rows.h"

#include "backends/cpu/kernels/weighted_rows.h"
#include "backends/cpu/lowerings/checked_indices.h"
#include "backends/cpu/lowerings/families.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kLeastColumns = 16;  // narrower rows leave most lanes idle
constexpr int64_t kMostTerms = 1024;   // bounds the rounding error of a sum in order

struct Bags {
  Value gather;   ///< [sums * terms, columns]
  Value weights;  ///< One for each of its rows, or fewer that broadcast to those.
  Value terms;    ///< [..., terms, columns]
};

bool takes_whole_rows(const Value& gather, int64_t columns) {
  if (gather.node().kind != OpKind::Gather || gather.rank() != 2 || gather.shape()[1] != columns) return false;
  const int64_t entries = operand(gather).shape()[0];
  return attributes<IndexAttributes>(gather.node()).axis == 0 && operand(gather, 1).shape()[1] == 1 && entries > 0 &&
         entries <= INT32_MAX;
}

/// `sum` is a `ReduceSum`.
std::optional<Bags> find_bags(const Node& sum, const Value& terms) {
  const Shape& shape = terms.shape();
  if (terms.node().kind != OpKind::Mul || terms.dtype() != DType::F32 || shape.rank() < 2 ||
      attributes<AxesAttributes>(sum).axes != Ints{shape.rank() - 2})
    return {};
  if (shape.element_count() == 0 || shape[-1] < kLeastColumns || shape[-2] > kMostTerms) return {};
  for (const size_t side : {0, 1}) {
    const Value rows = operand(terms, side), spread = operand(terms, 1 - side);
    const Value gather = rows.node().kind == OpKind::Reshape ? operand(rows) : rows;
    if (spread.node().kind != OpKind::Broadcast || !takes_whole_rows(gather, shape[-1])) continue;
    const Value weights = operand(spread);
    if (weights.shape()[-1] == 1) return Bags{gather, weights, terms};
  }
  return {};
}

Routine lower_bags(const Site& site) {
  const int64_t columns = site.operands[0].shape[1], sums = result_shape(site.node).element_count() / columns;
  const int64_t terms = site.operands[1].shape[0] / sums;
  return {"weighted rows", 0, [=, threads = site.threads](const Invocation& run) {
            sum_weighted_rows({.sums = sums,
                               .terms = terms,
                               .columns = columns,
                               .table = run.operand(0),
                               .rows = run.operand<int32_t>(1),
                               .weights = run.operand(2),
                               .result = run.result()},
                              threads);
          }};
}

Values emit_bags(const Bags& bags, const TensorType& result) {
  const Value table = operand(bags.gather);
  const AttributesPtr gather = bags.gather.node().attributes;
  const Shape terms = bags.terms.shape();
  const Value rows = checked_indices(operand(bags.gather, 1), table.shape()[0], gather);
  return emit_step("weighted rows", {.lower = lower_bags, .flops = 2.0 * terms.element_count()},
                   {table, rows, broadcast_to(bags.weights, terms.with(terms.rank() - 1, 1))}, {result});
}

}  // namespace

Graph sum_gathered_rows_in_place(Graph graph) {
  const auto sums_bags = [&](const Node& node) {
    return node.kind == OpKind::ReduceSum && find_bags(node, graph.value(node.operands[0]));
  };
  if (std::ranges::none_of(graph.nodes(), sums_bags)) return graph;
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t) {
    return sums_bags(op.node) ? emit_bags(*find_bags(op.node, op[0]), op.type()) : Values();
  }));
}

}  // namespace cotan::cpu

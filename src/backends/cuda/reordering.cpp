// Sorts nodes by their times.
#include "backends/cuda/reordering.h"

#include <numeric>

#include "ops/rewrite.h"

namespace cotan::cuda {

Timetable::Timetable(const Graph& graph) : graph_(graph), times_(graph.nodes().size()) {
  std::iota(times_.begin(), times_.end(), 0);
}

Graph Timetable::sorted() && {
  std::vector<uint32_t> order;
  const std::vector<bool> live = live_nodes(graph_);
  for (uint32_t index = 0; index < live.size(); ++index) {
    const std::vector<ValueId>& operands = graph_.nodes()[index].operands;
    if (operands.empty()) times_[index] = 0;
    for (const ValueId operand : operands) times_[index] = std::max(times_[index], times_[operand.node]);
    if (live[index]) order.push_back(index);
  }
  std::ranges::stable_sort(order, {}, [&](uint32_t index) { return times_[index]; });

  Graph target(graph_.name());
  Rewriter rewriter(graph_, target);
  rewriter.copy_declarations();
  for (const uint32_t index : order) {
    if (rewriter[{index}]) continue;
    Application op{target, graph_.nodes()[index]};
    for (const ValueId operand : op.node.operands) op.operands.push_back(rewriter[operand]);
    uint32_t result = 0;
    for (Value& copy : copy_node(op)) rewriter[{index, result++}] = std::move(copy);
  }
  rewriter.finish();
  return target;
}

}  // namespace cotan::cuda

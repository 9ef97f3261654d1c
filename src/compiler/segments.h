// A graph cut at its loops and conds, into segments that a backend can take as they are.
//
//   segment 0 ─► loop ─► segment 1 ─► cond ─► segment 2, which alone makes the updates
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// All its ids are of the whole graph.
struct Segment {
  Graph graph;
  std::vector<ValueId> inputs, params, outputs;  ///< What those of its own graph stand for.

  std::optional<uint32_t> control;  ///< The node with bodies that follows. The last segment has none.
  /// That node's operands, or what they are reshapes of. Each is an input, a parameter, or made by then.
  std::vector<ValueId> operands;

  bool has_work() const { return !graph.outputs().empty() || !graph.updates().empty(); }
};

struct Segments {
  std::vector<Segment> all;
  /// For each output, whether it is made before the last segment. That gives the others, in order.
  std::vector<bool> is_early;
};

/// A node goes to the segment that it stands in. But a source, a view, and a node flagged in `is_repeated` go to every
/// segment that reads them.
Segments cut_into_segments(const Graph& graph, std::vector<bool> is_repeated = {});

}  // namespace cotan

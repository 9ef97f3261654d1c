// A GPU reports an index out of range only after the run. These keep such a run from changing a parameter.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// The indices of a gather or a scatter, with the length of the axis that they are for.
struct Lookup {
  ValueId indices;
  int64_t length;
  bool wraps;  ///< Whether negative ones count from the end.
};
/// Nothing for any other node.
std::optional<Lookup> lookup_of(const Graph& graph, const Node& node);

/// Gives the loss, or NaN if it depends on an index that is out of range.
Value with_index_checks(const Value& loss);

/// A graph that makes its updates only in a run whose indices and labels are all in range.
Graph with_guarded_updates(Graph graph);

}  // namespace cotan

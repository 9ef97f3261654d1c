// A GPU reports an index out of range only after the run. These keep such a run from changing a parameter.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// Gives the loss, or NaN if it depends on an index that is out of range.
Value with_index_checks(const Value& loss);

/// A graph that makes its updates only in a run whose indices and labels are all in range.
Graph with_guarded_updates(Graph graph);

}  // namespace cotan

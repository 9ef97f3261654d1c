// Multiplying all the xs of a scan by its weights in one product, before it starts.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// For products of a few rows, which would read the weights again at each step. It comes after differentiation, since
/// checkpoints could not spare the memory for its results. It expects a simplified graph, and leaves bodies alone.
Graph with_projected_inputs(const Graph& graph);

}  // namespace cotan

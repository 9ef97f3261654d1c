// Trading time for memory: the backward pass computes activations again instead of keeping them.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// `cotangent` is where the graph's backward pass starts. The forward pass is cut into segments where little crosses,
/// and only that is kept. The backward pass computes each segment again when it gets there, with the same results.
Graph recompute_activations(const Graph& graph, ValueId cotangent);

/// Drops only what one pass over memory gives back from values that are kept anyway, such as the results of norms and
/// of a gated activation. That is two fifths of what a decoder keeps.
Graph recompute_cheap_activations(const Graph& graph, ValueId cotangent);

}  // namespace cotan

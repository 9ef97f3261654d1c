// A stand-in for a graph, in which analyses that go op by op can see into its loops and conds.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// A graph with the same inputs and parameters, which gives `outputs`. Each value in it depends on the same ones, along
/// the same axes and through the same ops, but its numbers are wrong: never run it. A huge loop stays as it is.
Graph outline_of(const Graph& graph, const std::vector<ValueId>& outputs);

}  // namespace cotan

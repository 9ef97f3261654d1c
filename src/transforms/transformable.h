// The form in which grad, jvp and vmap take a graph.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// Simplified and raised. While sizes are open (ops/open_sizes.h) it stays as it was spelled instead, since a folded
/// mask or a recognised one no longer says what it would be at another size.
Graph transformable(const Graph& graph);

}  // namespace cotan

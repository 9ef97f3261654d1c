// Gives a norm that is spelled out in small ops, over any axes, the accuracy of the norm ops. This is part of what a
// graph means, so it holds on `Reference` too, and the graph need not be simplified.
#pragma once

#include <optional>

#include "cotan/graph.h"

namespace cotan {

/// Whether it is a matmul of rows by columns, one of each, which is how an einsum spells a sum of squares.
bool is_dot_product(const Node& node);

// Each gives nothing if it has nothing to change.

/// Computes deviations from a mean, and variances, so that a large mean cancels none of their digits.
std::optional<Graph> remove_cancellation(Graph& graph);

/// Computes in f32 the sums of 16-bit floats, the products that they sum, and the arithmetic that applies them.
std::optional<Graph> widen_statistics(const Graph& graph);

/// Both.
inline std::optional<Graph> steady_statistics(Graph& graph) {
  std::optional<Graph> centred = remove_cancellation(graph);
  std::optional<Graph> widened = widen_statistics(centred ? *centred : graph);
  return widened ? std::move(widened) : std::move(centred);
}

}  // namespace cotan

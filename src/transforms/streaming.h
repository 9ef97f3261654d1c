// Evaluates a large value a few elements at a time, so that the steps on the way to it are never in memory whole.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// Elements in one piece. Their plain evaluation, in doubles, stays in the L2 cache.
inline constexpr int64_t kStreamedElements = 1 << 14;

/// Whether each element of the node's result is made from at most one element of each operand.
bool can_stream(const Graph& graph, const Node& node);

// All that these depend on is either known, as `known_value` leaves it, or can be streamed.

/// The elements from `begin` to `end`, in row-major order.
Tensor stream(const Graph& graph, ValueId value, int64_t begin, int64_t end);
Tensor stream_whole(const Graph& graph, ValueId value);

}  // namespace cotan

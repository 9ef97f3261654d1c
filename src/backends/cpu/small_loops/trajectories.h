// Finding an axis along which a loop's body does the same to independent trajectories, as `vmap` makes one.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu::small_loops {

/// Where the trajectories lie in one value. A reshape may have merged them with other things into one axis.
struct LaneAxis {
  int axis = -1;       ///< Negative if they all share the value.
  int64_t stride = 0;  ///< The elements from one to the next.

  explicit operator bool() const { return axis >= 0; }
};

struct Trajectories {
  int64_t count = 1;
  std::vector<LaneAxis> axes;  ///< For each node.

  /// What one trajectory has of a node's result.
  Shape shape_of(const Graph& body, uint32_t node) const;
};

/// The ways to see a body, of which the first is as one trajectory. Trajectories meet only in sums. The body's nodes
/// are primitives with one result.
std::vector<Trajectories> find_trajectories(const Graph& body, size_t carries);

}  // namespace cotan::cpu::small_loops

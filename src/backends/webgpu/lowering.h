// From a prepared graph to the dispatches that run it. This needs no hardware.
#pragma once

#include "backends/webgpu/site.h"

namespace cotan::webgpu {

/// The arena holds the schedule's own, the inputs, the outputs, the fault, and the steps' scratch memory.
struct LoweredGraph {
  std::vector<Tensor> constants;
  std::vector<std::vector<Dispatch>> steps;
  std::vector<Region> inputs, outputs;
  std::optional<Region> fault;  ///< If any kernel may report one.
  std::vector<IndexCheck> checks;

  /// An arena too large for one buffer is cut into pages. What starts in one lies wholly in it, so a page can be longer
  /// than its span, or empty.
  size_t page_span = 0;
  std::vector<size_t> page_bytes;
  Plan plan;
};

LoweredGraph lower_graph(const Graph& graph, const Abilities& abilities);

}  // namespace cotan::webgpu

// From a prepared graph to the operations that run it. With no card in the setting this needs no hardware.
#pragma once

#include "backends/cuda/queue.h"
#include "backends/cuda/site.h"

namespace cotan::cuda {

struct LoweredStep {
  std::vector<Operation> operations;
  bool is_all_reduce = false;
  size_t scratch_offset = 0;  ///< In the arena.
};

/// The arena holds the fault, the inputs, the outputs, the schedule's own arena, and the steps' scratch memory.
struct LoweredGraph {
  std::vector<Buffer> buffers;  ///< Each is in the arena, a parameter or a constant.
  std::vector<Tensor> constants;
  std::vector<LoweredStep> steps;
  Queue::Places places;
  std::vector<IndexCheck> checks;
  size_t counter_bytes = 0;
  Plan plan;
};

LoweredGraph lower_graph(const Graph& graph, const Setting& setting);

}  // namespace cotan::cuda

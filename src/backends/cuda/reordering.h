// Moving nodes within a graph. Fusion and the order of steps follow the order of the nodes.
#pragma once

#include "ops/op.h"

namespace cotan::cuda {

/// A time for each node, which starts as its index.
class Timetable {
 public:
  explicit Timetable(const Graph& graph);

  void set(uint32_t node, uint32_t time) { times_[node] = time; }
  /// The graph with its nodes in that order, but none before its operands. Equal times keep their order.
  Graph sorted() &&;

 private:
  const Graph& graph_;
  std::vector<uint32_t> times_;
};

}  // namespace cotan::cuda

// A graph that is compiled by itself has no builder to go back to. So each run checks its guards, and throws.
#pragma once

#include "cotan/graph.h"

namespace cotan {

class GuardChecks {
 public:
  /// Gives the graph one more output, a verdict on each guard. It then makes its updates only if all hold.
  explicit GuardChecks(Graph& graph);

  /// Takes that output, on any device.
  void require_all(const Tensor& verdicts) const;

 private:
  std::vector<Node> guards_;
};

}  // namespace cotan

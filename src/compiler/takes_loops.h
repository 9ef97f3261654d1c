// A backend that runs some loops whole, so that the host need not start each of their steps.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// A `Backend` may be this too. A loop that it takes still ends a segment, but its body is not prepared.
class TakesLoops {
 public:
  virtual ~TakesLoops() = default;
  /// The executable's inputs are the loop's operands, and its outputs the results. Null leaves the loop to the driver.
  virtual std::unique_ptr<Executable> compile_loop(const Graph& graph, const Node& loop,
                                                   const CompileOptions& options) const = 0;
};

/// Null unless the node is a loop that the backend takes.
inline std::unique_ptr<Executable> compile_whole_loop(const Backend& backend, const Graph& graph, const Node& node,
                                                      const CompileOptions& options) {
  const auto* taker = dynamic_cast<const TakesLoops*>(&backend);
  return taker && node.kind != OpKind::Cond ? taker->compile_loop(graph, node, options) : nullptr;
}

}  // namespace cotan

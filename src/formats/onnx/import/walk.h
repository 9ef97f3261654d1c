// The order in which a graph's nodes are built, chosen so that a model whose shapes depend on data takes few stages.
#pragma once

#include "formats/onnx/import/scope.h"
#include "transforms/staging.h"

namespace cotan::onnx {

/// Puts off each node that counts its results until nothing else can be built. Those that do not depend on each other
/// then stand side by side. The nodes must be sorted, and stay so.
void put_off_counting(GraphDef& graph);

/// Gives a graph's nodes in turn. Meanwhile it tells the call's stages what the rest will read, and which counts are
/// about to be asked for.
class Walk {
 public:
  explicit Walk(Scope& scope);
  /// The next node's position, or nothing at the end.
  std::optional<size_t> next();

 private:
  void list_reachable(Values& values) const;
  void foresee_counts();

  Scope& scope_;
  const GraphDef& definition_;
  size_t begun_ = 0;                          ///< How many nodes have been given.
  size_t foreseen_ = 0;                       ///< The end of the last run of counting nodes.
  std::optional<ReachableValues> reachable_;  ///< Only where the call may have stages.
};

}  // namespace cotan::onnx

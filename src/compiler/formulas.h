// How graphs in f64 are scheduled for a target that `runs_formulas`.
//
// Such a graph is seldom layers. It is a long formula in a few arrays and many single numbers, and its gradient ends in
// a sum over all the data for each of those numbers. All that can be one pass over the data.
#pragma once

#include "ops/op.h"

namespace cotan {

/// The limits of a group in f64.
inline constexpr size_t kMaxFormulaTasks = 256;
inline constexpr int kMaxFormulaAccesses = 256;

/// Whether the node reduces many numbers in f64 to one. Fewer are best left a row, which what follows them can join.
inline bool is_long_total(const Graph& graph, const Node& node) {
  constexpr int64_t kLongestRow = 2048;
  return op_of(node).op_class == OpClass::Reduction && node.results[0].dtype == DType::F64 &&
         node.results[0].shape.element_count() == 1 && graph.type(node.operands[0]).shape.element_count() > kLongestRow;
}

}  // namespace cotan

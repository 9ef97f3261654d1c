// Rewrites a graph, in the order given here, until each node is one MLX call that gives our result.
// All knowledge of where MLX's rules differ from ours is in these, so the module has next to none.
#pragma once

#include "backends/mlx/instruction.h"
#include "ops/rewrite.h"

namespace cotan::mlx {

/// Whether MLX has a fused op that `fit_composites` can make follow our rules.
bool has_fused_form(const Graph& graph, const Node& node);

/// Norms and attention.
Graph fit_composites(const Graph& graph);

/// Convolutions and pools, which are already channels-last.
Graph fit_windows(const Graph& graph);

/// Empty tensors, integers, NaN, 16-bit sums and indices.
Graph fit_primitives(const Graph& graph);

/// Adds one of the operations of instruction.h.
template <class Operation>
Value emit_own(Operation operation, const Values& operands, const TensorType& type) {
  return emit(OpKind::BackendOp, operands, make_attributes(std::move(operation)), {type});
}

inline bool is_empty(const TensorType& type) { return type.shape.element_count() == 0; }

inline bool touches_nothing(const Application& op) {
  return is_empty(op.type()) || std::ranges::any_of(op.operands, is_empty, &Value::type);
}

}  // namespace cotan::mlx

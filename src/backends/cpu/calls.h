// Finding what runs a node that is not fused: its lowering, or its plain evaluation.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

/// No call has more operands, or more results. Only those that read the parts of a concat have nearly so many.
inline constexpr size_t kMaxCallTensors = 64;

/// The lowerings for nodes of a kind. A node gets the first that takes it.
const std::vector<Lowering>& lowerings_for(OpKind kind);
/// Null if none takes the node, even with its 16-bit floats as f32.
const Lowering* find_lowering(const Graph& graph, const Node& node);
/// Null unless a lowering takes the node as it is.
const Lowering* find_direct_lowering(const Graph& graph, const Node& node);

/// Whether it writes a result as f16 or bf16 too: one that may take over an operand which it reads so, as a cache does.
inline bool writes_narrow(const Lowering& lowering, size_t result) {
  return result == 0 && (lowering.overwritable_operands & lowering.narrow_operands) != 0;
}

/// It never fails: a node that no lowering takes is evaluated plainly.
Routine lower_call(const Graph& graph, const Site& site);

/// Scatter and the ops along one axis, which need no kernels of their own.
std::vector<Lowering> indexing_lowerings();

}  // namespace cotan::cpu

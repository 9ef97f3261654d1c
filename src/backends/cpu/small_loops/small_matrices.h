// Solvers and factorisations of a few unknowns, as a Kalman filter or an implicit step has them, in elementwise ops.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu::small_loops {

/// Whether it is such a node. Those that iterate, and `Qr`, are not.
bool is_on_small_matrices(const Graph& graph, const Node& node);

Graph with_small_matrices_spelled_out(const Graph& graph);

}  // namespace cotan::cpu::small_loops

// Products with matrices that are picked from a stack, as a mixture of experts has them.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu {

/// Lets a batched matmul whose matrices are gathered read them where they lie. A frozen stack is packed once.
Graph read_picked_matrices_in_place(Graph graph);

}  // namespace cotan::cpu

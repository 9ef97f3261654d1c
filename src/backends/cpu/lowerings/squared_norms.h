// The sum of a large gradient's squares, as one step.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu {

Graph merge_squared_norms(Graph graph);

}  // namespace cotan::cpu

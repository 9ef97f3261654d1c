// Has a costly activation between two products keep its slopes for the backward pass, in place of its input.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu {

Graph keep_activation_slopes(Graph graph);

}  // namespace cotan::cpu

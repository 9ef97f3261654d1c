// Adding a low-rank update to a product while its blocks are in cache.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu {

/// Where a product with packed weights is added to one of little depth, as in both passes of LoRA, the first's step
/// computes the second too. That result then never goes through memory. It comes after the weights' steps are made.
Graph absorb_thin_products(Graph graph);

}  // namespace cotan::cpu

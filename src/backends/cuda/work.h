// The operations in the steps that only CUDA has, for plans.
#pragma once

#include "ops/op.h"

namespace cotan::cuda {

/// As `least_flops`, for any node.
double flops_of(const Node& node, const Types& operands);

}  // namespace cotan::cuda

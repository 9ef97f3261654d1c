// An activation and its derivative in one pass, for those whose two formulas share their costly part.
#pragma once

#include "backends/cpu/platform.h"
#include "cotan/nn.h"

namespace cotan::cpu {

/// `y` may be `x`.
using SlopeKernel = void (*)(const float* x, int64_t count, float* y, float* slopes);

/// Null if there is none for the activation.
SlopeKernel slope_kernel(Isa isa, Activation activation);

}  // namespace cotan::cpu

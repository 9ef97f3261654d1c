// The gate of a feed-forward layer: the activation of one product times another.
#pragma once

#include "backends/cpu/platform.h"
#include "cotan/nn.h"

namespace cotan::cpu {

/// gates[i] = activation(gates[i]) * values[i], for whole vectors.
using GateKernel = void (*)(float* gates, const float* values, int64_t count);

/// Null for an activation that is not used as a gate.
GateKernel gate_kernel(Isa isa, Activation activation);

}  // namespace cotan::cpu

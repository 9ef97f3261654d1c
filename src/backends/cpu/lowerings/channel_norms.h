// Batch and group norms on the CPU.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> channel_norm_lowerings();

/// Joins each channels-last norm with the activation after it, in both passes, and hands its factors to its backward
/// op. It decomposes the group norms that were left channels-first, for which the kernels of rows are the right ones.
Graph fuse_channel_norms(Graph graph);

}  // namespace cotan::cpu

// Pooling over dense channels-last images of bytes.
#pragma once

#include "backends/cpu/kernels/pooling.h"

namespace cotan::cpu {

/// Padding never wins: a window of nothing else gives the lowest code.
void max_pool_bytes(const PoolShape& shape, bool is_signed, const void* x, void* y, int threads);

}  // namespace cotan::cpu

// Pooling over dense channels-last images: x is [batch, spatial..., channels], and so is y.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/window.h"

namespace cotan::cpu {

struct PoolShape {
  int64_t batch, channels;
  Window window;
};

/// `winners`, if not null, is shaped as y and receives each maximum's row-major index over x's spatial axes. The first
/// maximum wins, the first NaN beats any number, and padding never wins: a window of nothing else gives -inf and -1.
void max_pool(const PoolShape& shape, const float* x, float* y, int32_t* winners, int threads);

/// Writes all of dx.
void max_pool_backward(const PoolShape& shape, const float* dy, const int32_t* winners, float* dx, int threads);

/// y = scale * the sum of each window, where padding counts as zero.
void window_sum(const PoolShape& shape, const float* x, float scale, float* y, int threads);

}  // namespace cotan::cpu

// Pooling in f64, with the layout and the rules of pooling.h.
#pragma once

#include "backends/cpu/kernels/pooling.h"

namespace cotan::cpu {

void window_sum(const PoolShape& shape, const double* x, double* y, int threads);
/// `winners` is not null.
void max_pool(const PoolShape& shape, const double* x, double* y, int32_t* winners, int threads);

}  // namespace cotan::cpu

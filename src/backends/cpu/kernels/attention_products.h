// Attention's products. They are so small and so shallow that a `BlockProduct`'s tables, epilogue and prefetching
// would take about a tenth of their time.
#pragma once

#include "backends/cpu/kernels/attention_rows.h"

namespace cotan::cpu {

/// Some rows of one head. They are short and far apart, which the hardware prefetcher does not follow.
struct ExpectedRows {
  Strided<const float> matrix{};
  int64_t rows = 0, columns = 0;
};

/// c = a b, or c += a b. One of a's strides is 1, and b is as `Microkernels::pack` leaves it.
struct SmallProduct {
  int64_t rows, columns, depth;
  Strided<const float> a;
  const float* b;
  int64_t b_panel_stride;
  Strided<float> c;
  bool adds;
  ExpectedRows expected;  ///< To prefetch meanwhile.
};

using SmallProductKernel = void (*)(const SmallProduct& product);
SmallProductKernel small_product_kernel(Isa isa);

}  // namespace cotan::cpu

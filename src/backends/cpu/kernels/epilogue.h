// The elementwise work that a matrix product or a convolution applies to its result on the way out.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/function_ref.h"

namespace cotan::cpu {

/// A rectangle of a result that is seen as a matrix. Rows are numbered through all leading axes, batches included.
struct ResultBlock {
  int64_t first_row, rows, first_column, columns;
};

/// result = clamp(product + bias[column] + residual[row, column], low, high), in registers. NaN passes the clamp.
struct Epilogue {
  const float* bias = nullptr;
  const float* residual = nullptr;  // laid out as the result is, and not overlapping it
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  /// If set, is given each finished block once, while it is in cache, and may rewrite it. `worker` is below the plan's
  /// thread count.
  FunctionRef<void(const ResultBlock& block, int worker)> on_block;
};

}  // namespace cotan::cpu

// The elementwise work that a matrix product or a convolution applies to its result on the way out.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/thread_pool.h"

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

/// Hands a whole result to the callback, for a kernel that finishes no block early.
inline void visit_all_rows(const Epilogue& epilogue, int64_t rows, int64_t columns, int threads) {
  if (!epilogue.on_block || columns == 0) return;
  parallel_ranges(threads, rows, static_cast<double>(columns), [&](int64_t begin, int64_t end, int worker) {
    epilogue.on_block({begin, end - begin, 0, columns}, worker);
  });
}

}  // namespace cotan::cpu

// The tiled kernel behind matmul and convolution: a batch of matrix products, whose factors may lie in any pattern.
#pragma once

#include "backends/webgpu/site.h"

namespace cotan::webgpu {

struct Factor {
  Memory memory;
  /// The body of a function that gives an element's offset from `batch`, `outer` and `depth`. `outer` is the row of the
  /// left factor, or the column of the right one.
  std::string offset;
  bool runs_along_depth = true;  ///< Whether neighbours in memory differ in depth, or in `outer`.
  bool has_vectors = false;      ///< Whether, that way, each four elements are one aligned vector.
  bool has_padding = false;      ///< Whether the offset may be negative, which stands for a zero.
};

struct Product {
  int64_t batches = 1, rows = 1, columns = 1, depth = 1;
  Factor left, right;
  int64_t batch_stride = 0, row_stride = 0;  ///< In the call's result, where columns are neighbours.
};

/// Computes the call's result and runs its epilogue. The shader has what the factors' offsets use. In place of the
/// strides it may have `start_of_row(batch, row)`, which is negative for a row that the result does not have.
void multiply(Site& site, const Product& product, Shader shader = {});

}  // namespace cotan::webgpu

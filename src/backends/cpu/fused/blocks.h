// Vector loops over small matrices: strided copies, and reductions along rows and down columns.
#pragma once

#include "backends/cpu/platform.h"
#include "cotan/dtype.h"
#include "cotan/op_kind.h"

namespace cotan::cpu {

/// Where a matrix lies. Strides count elements.
struct Block {
  void* data;
  int64_t row_stride, column_stride;
};

/// The two do not overlap.
using CopyBlock = void (*)(Block from, Block to, int64_t rows, int64_t columns);
CopyBlock find_block_copy(Isa isa, size_t element_bytes);

/// Each takes a dense matrix of lanes.
struct BlockReduction {
  /// Writes a result for each row.
  void (*rows)(const void* matrix, int64_t rows, int64_t columns, void* results) = nullptr;
  /// Combines every row into `totals`.
  void (*columns)(const void* matrix, int64_t rows, int64_t columns, void* totals) = nullptr;
  /// Sets totals to the value that changes nothing.
  void (*clear)(void* totals, int64_t count) = nullptr;
};
/// Null functions if there is none for such lanes.
BlockReduction find_block_reduction(Isa isa, OpKind kind, DType lane);

}  // namespace cotan::cpu

// The vector code under every integer matrix product and convolution.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_finish.h"
#include "backends/cpu/kernels/integer_panels.h"
#include "backends/cpu/kernels/integer_rows.h"

namespace cotan::cpu {

/// The deepest block. Two bits for each of its runs fill a word.
inline constexpr int64_t kMostRuns = 16;

/// What A's zero point adds to the sums of each run of a slab, negated: in each column's two 16-bit lanes, and whole.
struct alignas(kCacheLineBytes) RunOffsets {
  int16_t halves[kMostRuns][2 * kSlabColumns];
  int32_t whole[kMostRuns][kSlabColumns];
};

/// Rows of a slab of the result or the residual, to be prefetched. They are not pointers, so that none may be null.
struct RowsAhead {
  uintptr_t first = 0;
  int64_t stride = 0, bytes = 0;
};

/// sums = addend + A B, for one slab of B and up to kMostRuns runs of depth, which stay in L1 while A streams past.
/// A dot product leaves A's zero point to the caller. Without one, it is subtracted here.
struct IntegerBlock {
  ByteRows a;        // its depth is whole turns
  const uint8_t* b;  // the first line, in the first panel
  int64_t columns, panel_bytes;
  const int32_t* addend;  // may be `sums`
  int64_t addend_stride;
  int32_t* sums;  // rows of kSlabColumns, written to the end of the last panel

  // The strips that share this B also share the prefetching of the next, which is laid out likewise.
  const uint8_t* next_b;
  int64_t first_strip, strips;
  RowsAhead result, residual;

  // Only without a dot product. Both kinds of bounds are readable for kMostRuns runs.
  const RunBounds *a_bounds, *b_bounds;
  int64_t a_bounds_stride;    // between strips
  const RunOffsets* offsets;  // null if the zero point is zero
};

struct IntegerMicrokernels {
  void (*multiply)(const IntegerBlock& block);
  void (*find_offsets)(const IntegerBlock& block, RunOffsets& offsets);
  /// to[i, j] = from[j] - row_factors[i] column_factors[j], where the rows of `to` are kSlabColumns apart.
  void (*subtract_products)(const int32_t* from, const int32_t* row_factors, int64_t rows,
                            const int32_t* column_factors, int64_t columns, int32_t* to);
};

const IntegerMicrokernels& integer_microkernels(Isa isa);

}  // namespace cotan::cpu

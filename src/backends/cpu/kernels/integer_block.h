// The block product under every integer matrix product and convolution.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_finish.h"
#include "backends/cpu/kernels/integer_panels.h"
#include "backends/cpu/kernels/integer_rows.h"

namespace cotan::cpu {

/// Rows of a slab of the residual, to be prefetched. With no bytes there are none.
struct RowsAhead {
  uintptr_t first = 0;
  int64_t stride = 0, bytes = 0;
};

/// sums = addend + A B, for a chunk of one slab of B, which stays in L1 while A streams past.
struct IntegerBlock {
  ByteRows a;        // its depth is one or more whole turns
  const uint8_t* b;  // the chunk's first line, in the first panel
  int64_t columns, panel_bytes;
  const int32_t* addend;  // may be `sums`
  int64_t addend_stride;
  int32_t* sums;  // rows of kSlabColumns, written to the end of the last panel

  // The strips that share this chunk also share the prefetching of the next, which is laid out likewise.
  const uint8_t* next_b;
  int64_t first_strip, strips;
  RowsAhead residual;
};

/// For an instruction set that has a dot product. A's zero point is left to the caller.
void multiply_by_dots(Isa isa, const IntegerBlock& block);

/// to[i, j] = from[j] - row_factors[i] column_factors[j], where the rows of `to` are kSlabColumns apart.
void subtract_products(Isa isa, const int32_t* from, const int32_t* row_factors, int64_t rows,
                       const int32_t* column_factors, int64_t columns, int32_t* to);

}  // namespace cotan::cpu

// What the kernels that read block-quantized weights share.
#pragma once

#include "backends/cuda/site.h"
#include "codegen/span_reader.h"

namespace cotan::cuda {

/// The matrix that a step reads. The definitions give its sizes, the step's result type `T`, and these:
///
///   Stored                     a kernel's parameter, with `bytes`, `scales` and `zeros`
///   stored.from(row)           the rows from an even one on
///   stored.read(row, index)    a `Span`, of which `step(span, k)` gives a weight before it is scaled
struct StoredMatrix {
  SpanReader reader;
  std::array<int64_t, 3> row_bytes;  ///< Of each operand, or 0 if it is absent.
  Definitions definitions;
  Arguments arguments;  ///< For `Stored`.
};
StoredMatrix stored_matrix(const Site& site, int most_span);

}  // namespace cotan::cuda

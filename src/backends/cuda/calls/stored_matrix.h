// What the kernels that read block-quantized weights share.
#pragma once

#include "backends/cuda/site.h"
#include "codegen/span_reader.h"

namespace cotan::cuda {

inline constexpr size_t kStoredArguments = 3;

/// A quantized matrix. The definitions give its sizes, the step's result type `T`, and these:
///
///   Stored                     a kernel's parameter, with `bytes`, `scales` and `zeros`: null if absent
///   stored.from(row)           the rows from an even one on
///   stored.read(row, index)    a `Span`, of which `step(span, k)` gives a weight before it is scaled
struct StoredMatrix {
  SpanReader reader;
  Definitions definitions;
};
StoredMatrix stored_matrix(const QuantizedAttributes& quantized, const Types& stored, DType result, int most_span);

}  // namespace cotan::cuda

// The vector code of a recurrent layer: its cells, as the ops' decompositions have them, and a product for few rows.
#pragma once

#include "backends/cpu/kernels/microkernel.h"
#include "ops/recurrent.h"

namespace cotan::cpu {

/// Some units of one row at one step. In `sums` the gates lie `sums_stride` apart, and in all else `width`.
struct CellRow {
  int64_t units, width;
  const float* sums;  // of the weights' products
  int64_t sums_stride;
  float* memory;  // an LSTM's, or its cotangent; it is read and written
};

struct ForwardRow : CellRow {
  const float *inputs, *biases, *old_hidden;
  float *hidden, *shown;  // both get the new hidden value
  float* record;          // may be null
};

struct BackwardRow : CellRow {
  const float *record, *arriving;
  float* d_hidden;  // the share that does not go through the weights; it is read and written
  float *d_inputs, *d_products;
};

struct RecurrentKernels {
  void (*advance)(const ForwardRow& row);
  void (*retreat)(const BackwardRow& row);
  /// Does the first columns of a product of one or two rows, and says how many. It takes several panels at a time,
  /// since one would leave it waiting for each multiply-add. B is packed, A is contiguous, and nothing is clamped.
  int64_t (*multiply_if_thin)(const BlockProduct& product);
};

RecurrentKernels recurrent_kernels(Isa isa, RecurrentCell cell);

}  // namespace cotan::cpu

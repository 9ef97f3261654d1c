// Block products whose B is f16 or bf16, and the packing that they want. Sums are f32, as are A and C.
#pragma once

#include "backends/cpu/kernels/microkernel.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

/// Widening B in registers costs a strip a tenth of its time, and storing it as f32 four tenths. So up to this many
/// rows each strip widens it for itself.
inline constexpr int64_t kFewRows = 4 * kStripRows;

/// B[k, j] is at data[j / W * panel_stride + k * W + j % W], for panels of W columns. The last is padded with zeros.
struct HalfPanels {
  const uint16_t* data;
  int64_t panel_stride;
};

/// The two products ignore the `b` of their `BlockProduct`, and its strides.
struct HalfMicrokernels {
  /// For up to kFewRows rows. It reads B once and in order, so B need not fit a cache, and widens it in registers. A
  /// contiguous A needs no `a_depth`.
  void (*multiply_few)(const BlockProduct& product, HalfPanels b);
  /// For kStripRows rows. On the way it writes B to `wide`, as adjacent panels of f32 for the other rows. Most
  /// of that hides behind the multiply-adds.
  void (*multiply_and_widen)(const BlockProduct& product, HalfPanels b, float* wide);
  void (*pack)(const StridedMatrix<uint16_t>& source, uint16_t* panels, int64_t panel_stride);
  void (*widen)(const uint16_t* from, int64_t count, float* to);
};

/// `dtype` is F16 or BF16.
const HalfMicrokernels& half_microkernels(Isa isa, DType dtype);

}  // namespace cotan::cpu

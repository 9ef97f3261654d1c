// Applies an IntegerEpilogue to sums that a kernel has just left in the L1 cache.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_epilogue.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// The columns that are summed and finished together, and the pitch of their sums. As bytes they fill a cache line.
inline constexpr int64_t kSlabColumns = 64;
/// The rows whose sums are finished together: enough to pay for loading the epilogue's constants, in 6 KiB.
inline constexpr int64_t kBandRows = 24;

/// The epilogue's terms for some columns, padded with zeros to whole vectors.
struct alignas(kCacheLineBytes) SlabTerms {
  int32_t offsets[kSlabColumns];  // for the kernel to start its sums from
  float scales[kSlabColumns], biases[kSlabColumns];
  int64_t columns;
  bool stay_in_range;  // of 32-bit integers, whatever the sums are
};

/// One run's epilogue, with its scales multiplied together. Numbers are kept in steps of the next rounding's scale.
struct IntegerFinish {
  IntegerFinish(const IntegerEpilogue& epilogue, void* result, int64_t row_stride, Isa isa);

  void load_terms(int64_t first_column, int64_t columns, SlabTerms& terms) const;
  /// Asks for the memory that `apply` will write, which another core may hold.
  void prefetch(int64_t columns, int64_t rows, int64_t at) const;
  /// Writes `rows` rows, the first of which starts at element `at` of the result.
  void apply(const SlabTerms& terms, const int32_t* sums, int64_t rows, int64_t at) const;

  const IntegerEpilogue& epilogue;
  void* result;
  int64_t row_stride;
  Isa isa;
  float sum_factor, bias_factor, rounded_factor = 1, residual_factor;
  ValueRange limits;
};

/// Whether all the weights' zero points are in the middle of their type, so that signed weights need no correction.
bool are_centred(const IntegerOperands& operands, bool weights_are_signed, int64_t columns);

/// The zero points of some columns, as those of signed weights, padded with zeros to a slab.
void load_signed_zero_points(const IntegerOperands& operands, bool weights_are_signed, int64_t first_column,
                             int64_t columns, int32_t* zero_points);

}  // namespace cotan::cpu

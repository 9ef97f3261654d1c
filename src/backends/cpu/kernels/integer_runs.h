// The integer block product where there is no dot-product instruction.
//
// Each run of each register tile is summed in the quickest way that its bounds prove exact:
//
//   narrow   pmaddubsw, paddw            2 instructions for a vector of quads   if energy and peak are within bounds
//   paired   pmaddubsw, pmaddwd, paddd   3                                      if the peak is
//   wide     pmaddwd, paddd, twice       4                                      always
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_block.h"
#include "backends/cpu/kernels/microkernel.h"

namespace cotan::cpu {

/// The deepest chunk. A slab of it takes 32 KiB.
inline constexpr int64_t kMostRuns = 16;

/// One run of a strip of A. Where there is a zero point to take off anyway, the least byte has been taken from all,
/// which lowers the peak.
struct alignas(kRunDepth) StripRun {
  uint8_t rows[kStripRows][kRunDepth];
  int16_t offset[2];  // both are what turns those bytes into A less its zero point
};

/// For each run of a slab, the sums of the weights in each column's two 16-bit lanes.
struct alignas(kCacheLineBytes) LaneSums {
  int16_t runs[kMostRuns][2 * kSlabColumns];
};

/// Which of A's bounds are worth finding. The others exceed whatever weights allow.
enum class Measures : uint8_t { None, Peak, PeakAndEnergy };

/// Copies rows out strip by strip, each with all its runs, and finds the bounds of each run.
void cut_into_runs(Isa isa, const ByteRows& rows, Measures measures, StripRun* runs, RunBounds* bounds);

void sum_lanes(Isa isa, const IntegerBlock& block, LaneSums& sums);

/// A block's operands from its first run on. Both kinds of bounds are readable for kMostRuns runs.
struct RunOperands {
  const StripRun* a;
  const RunBounds* a_bounds;
  int64_t strip_stride;       // of both
  const RunBounds* b_bounds;  // in the first panel
  const LaneSums* lane_sums;  // may be null if the zero point is zero, or nothing was measured
};

/// Reads A from `operands`, and subtracts its zero point.
void multiply_by_runs(Isa isa, const IntegerBlock& block, const RunOperands& operands);

}  // namespace cotan::cpu

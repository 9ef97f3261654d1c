// Makes rows of A ready for an integer product: gathers a convolution's patches, and measures the rows.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_panels.h"
#include "backends/cpu/kernels/window.h"

namespace cotan::cpu {

/// Rows of bytes of the type that the instruction set multiplies. Each is readable to the end of its last run.
struct ByteRows {
  const uint8_t* data;
  int64_t count, depth, stride;
  int32_t zero_point;
};

/// Images whose patches are the rows of A, with the taps outermost.
struct PatchSource {
  const uint8_t *data, *end;  // nothing from `end` on is read
  const Window& window;
  int64_t channels, pixel_stride;
  uint8_t flip;     // applied to each byte that is read
  uint8_t padding;  // already flipped
};

/// Patches are copied in whole vectors, which may write this far past their end.
inline constexpr int64_t kPatchSlack = 32;

struct RowKernels {
  /// Whether A's bytes must be signed, as on Arm, or else unsigned.
  bool takes_signed;
  void (*gather)(const PatchSource& source, Interval pixels, uint8_t* patches, int64_t stride);
  /// The bounds of each run of a strip of rows. Energy takes most of the time, and is left at its greatest unless asked
  /// for.
  void (*measure)(const ByteRows& strip, bool measures_energy, RunBounds* bounds);
  /// The sum of each row, less its zero points.
  void (*sum)(const ByteRows& rows, int32_t* sums);
};

const RowKernels& row_kernels(Isa isa);

}  // namespace cotan::cpu

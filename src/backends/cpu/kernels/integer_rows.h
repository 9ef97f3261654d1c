// Makes rows of A ready for an integer product: gathers a convolution's patches, and sums the rows.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/window.h"
#include "backends/cpu/platform.h"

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

/// Whether A's bytes must be signed, as on Arm, or else unsigned.
bool multiplies_signed_rows(Isa isa);

void gather_patches(Isa isa, const PatchSource& source, Interval pixels, uint8_t* patches, int64_t stride);

/// The sum of each row, less its zero points.
void sum_rows(Isa isa, const ByteRows& rows, int32_t* sums);

}  // namespace cotan::cpu

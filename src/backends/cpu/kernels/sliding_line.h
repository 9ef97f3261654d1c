// One line of a convolution's results, for groups so narrow that the channels go across the lanes of a vector.
//
// A register tile is one vector of channels, for seven or eight pixels. It takes the rows under the window one by one,
// and each source pixel that it loads serves all the taps of that row:
//
//   source row   s0 s1 s2 s3 s4 s5 s6 s7 s8       sums   r0 r1 r2 r3 r4 r5 r6
//                      └──── w2 ─► r0, w1 ─► r1, w0 ─► r2
//
// With several channels in a group it does so once for each of them, spread over the lanes of its group.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/sweep.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// A row of the window that lies inside the source.
struct TapRow {
  const float* source;  // the row's pixel 0
  int64_t first_tap;    // of the filter's, in row-major order
};

/// Pointers are to the line's first channel, which starts a group and a vector.
struct SlidingLine {
  std::span<const TapRow> rows;
  int64_t channels, group;
  int64_t source_pitch, result_pitch;  // from one pixel of the image to the next
  const float* weights;                // [channels / lanes, group, taps, lanes], padded to whole vectors
  int64_t taps;
  float* result;  // the line's pixel 0
  const float *bias = nullptr, *residual = nullptr;
  float low = Epilogue().low, high = Epilogue().high;
  /// Whether the last rows and the result are dense and not yet in cache, so that they should be prefetched.
  bool is_streamed = false;
};

/// The taps of `width` go up the source.
using LineKernel = void (*)(const SlidingLine& line, const AxisSweep& width);

/// Takes any depthwise window. For wider groups it is null unless they fit the vectors, and the window is 3 taps wide.
LineKernel sliding_kernel(Isa isa, int64_t group, const AxisSweep& width);

}  // namespace cotan::cpu

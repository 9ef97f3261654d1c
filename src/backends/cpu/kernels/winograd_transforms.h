// The small linear maps of Winograd convolution, each on many channels at once.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/window.h"
#include "backends/cpu/platform.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

/// A square of pixels in a channels-last image. Only `rows` and `columns` of it lie inside the image.
struct TilePlace {
  int64_t corner, row_stride, column_stride;
  Interval rows, columns;
  int64_t channels;
  int64_t ahead = 0;  ///< From `corner` to the next tile's, which is fetched meanwhile.
};

/// Where transformed values go: channel c of point p is at p * point_stride + c / block * block_stride + c % block.
struct PointLayout {
  int64_t point_stride, block, block_stride;  // a block is whole vectors
};

/// Transformed values are read and written in whole vectors. In finding a largest magnitude, a NaN counts as infinite.
struct WinogradTransforms {
  /// Gives the largest magnitude that it read, as `output_gradient` does.
  float (*input)(const float* image, const TilePlace& place, int64_t channels, float* points,
                 const PointLayout& layout);
  /// Applies all of the epilogue but its callback.
  void (*output)(const float* points, int64_t point_stride, int64_t channels, const Epilogue& epilogue,
                 const TilePlace& place, float* image);
  /// From [filters, 9, width] of f32, f16 or bf16 to [points][filters, width], perhaps turning each filter half round.
  void (*filter)(const void* taps, DType dtype, int64_t filters, int64_t width, bool flips, float* points,
                 int64_t point_stride);
  /// The transposes of the last two.
  float (*output_gradient)(const float* image, const TilePlace& place, int64_t channels, float* points,
                           const PointLayout& layout);
  void (*filter_gradient)(const float* points, int64_t point_stride, int64_t filters, int64_t width, bool adds,
                          float* taps);
  float (*largest)(const float* values, int64_t count);
  /// Raises each of nine sizes to the largest magnitude of its tap in [filters, 9, width].
  void (*measure_taps)(const float* taps, int64_t filters, int64_t width, float* sizes);
};

const WinogradTransforms& winograd_transforms(Isa isa, int tile);

}  // namespace cotan::cpu

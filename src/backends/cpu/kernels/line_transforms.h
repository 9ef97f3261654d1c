// The transforms of Winograd's method along one axis, for tiles of four results and pieces of three to five taps.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/window.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

inline constexpr int64_t kLineTile = 4;

/// Pixel p of a line has its first channel at `start + p * stride`. Those that are not `inside` are padding.
struct LinePlace {
  int64_t start, stride;
  Interval inside;
};

/// Row r of point p is at `data + p * point_stride + r * pitch`. The point at infinity is the last.
struct PointRows {
  float* data;
  int64_t point_stride, pitch;
};

/// A piece of some filters. Tap t of source channel c is the row at `data + c * channel_stride + t * tap_stride`.
struct FilterPiece {
  const float* data;
  int64_t channels, channel_stride;
  int64_t taps, tap_stride;  ///< If they are too few for a piece, the rest are zeros.
  int64_t columns;           ///< Whole vectors.
};

struct LineTransforms {
  int64_t taps, points;
  /// Writes the largest magnitude in each of the first `pixels`, which for a NaN is infinite.
  void (*measure)(const float* image, const LinePlace& place, int64_t pixels, int64_t channels, float* sizes);
  /// Gives each point a row for each tile. The rows' pitch is the number of channels.
  void (*input)(const float* image, const LinePlace& place, int64_t tiles, const PointRows& points);
  /// Gives each point a row for each channel, and writes the largest magnitude of each tap.
  void (*filter)(const FilterPiece& piece, const PointRows& points, float* sizes);
  /// Writes the pixels that are inside, from 0 on. It does not call the epilogue's callback.
  void (*output)(const PointRows& points, int64_t channels, const Epilogue& epilogue, const LinePlace& place,
                 float* image);
};

const LineTransforms& line_transforms(Isa isa, int64_t taps);

}  // namespace cotan::cpu

// Forward convolution of channels-first images, with a row's pixels across the lanes of a vector.
//
// With few channels to a group, converting an image to channels-last and back costs more than convolving it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// The rows that a register tile spans when it has one channel.
inline constexpr int kPlanarRows = 4;
/// The height of the windows for which such a tile loads each row of its source once.
inline constexpr int kSharedRows = 3;

/// Some rows of results, in each of `channels` planes. They are at least a vector long.
struct PlanarBlock {
  int64_t channels, rows, columns;
  const float* source;
  int64_t source_stride;  // from one row of results to the next
  std::span<const int64_t> offsets;
  bool rows_share_sources;  // the window is in one plane, and its kSharedRows rows are `source_stride` apart
  const float* weights;     // [channels, offsets]
  float* result;
  int64_t plane_stride, row_stride;
  const float *bias, *residual;
  float low, high;
  /// The input of the next block, which is prefetched meanwhile.
  const float* later;
  int64_t later_planes, later_plane_stride, later_row_stride;
};

/// x is [batch, in_channels, height, width], and y likewise. An epilogue's columns are y's, and its rows all else.
class PlanarConvolution {
 public:
  /// Whether this kernel can run a shape, and run it well.
  static bool suits(const ConvolutionShape& shape);

  PlanarConvolution(const ConvolutionShape& shape, int threads);
  size_t scratch_bytes() const { return threads_ * copy_floats_ * sizeof(float); }
  void run(const float* x, const float* weights, float* y, const Epilogue& epilogue, void* scratch) const;

 private:
  /// How some planes of input lie: in x, or in a padded copy.
  struct Planes {
    int64_t row_stride, plane_stride;
    std::vector<int64_t> offsets;  // of each input channel and tap
  };
  /// Some results of one group, which counts through the batch.
  struct Piece {
    int64_t group;
    Interval rows, columns;
  };
  struct Operands {
    const float *x, *weights;
    float* y;
    const Epilogue& epilogue;
  };

  Planes planes_at(int64_t row_stride, int64_t plane_stride) const;
  Interval columns_in_place(const Piece& piece) const;
  void copy_padded(const float* planes, Interval rows, Interval columns, float* copy) const;
  void convolve(const Operands& operands, const Piece& piece, float* copy, bool prefetches) const;

  WindowAxis height_, width_;
  int64_t batch_, groups_, inputs_, outputs_;  // channels in each group
  int threads_;
  Isa isa_;
  int64_t band_, segments_;  // the rows of a task, and the parts into which tasks cut the width
  int64_t copy_floats_ = 0;  // 0 if there is no padding
  Planes in_x_, in_copy_;
};

}  // namespace cotan::cpu

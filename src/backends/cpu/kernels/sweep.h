// Convolution and its input gradient in one form: sweeps of a set of taps over a source image.
//
// The forward pass is one sweep. The input gradient takes one for each remainder of the position by the stride, with
// just the taps that reach such positions, so that it never multiplies by the zeros between strides.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/index_map.h"

namespace cotan::cpu {

/// For j below `count`, result[result_first + j * result_step] is the sum, for t below `taps`, of
/// source[source_first + j * source_step + t * tap_step] * weight[weight_first + t * weight_step].
struct AxisSweep {
  int64_t count, taps;
  int64_t result_first, result_step, result_size;
  int64_t source_first, source_step, tap_step, source_size;
  int64_t weight_first, weight_step, weight_size;
};
using Sweep = std::array<AxisSweep, 3>;

/// Together they write each pixel of the result once.
std::vector<Sweep> sweeps_of(const Window& window, ConvolutionPass pass);

/// A copy of a source image, with zeros wherever the sweeps leave it. Its layout is
/// [channels / block, batch, depth, height, width, block]: with small blocks, neighbouring pixels share cache lines.
class PaddedImage {
 public:
  /// `block` divides each group's channels, or is all the channels. The source lies as the layout's x does; if that is
  /// planar, `block` is 1.
  PaddedImage(int64_t batch, int64_t channels, int64_t block, const std::vector<Sweep>& sweeps,
              const ImageLayout& layout = {});

  /// Zero when the source will do as it is.
  int64_t floats() const;
  /// Returns what to read: `copy`, filled, or else the source.
  const float* prepare(const float* source, float* copy, int threads) const;

  /// An element's offset is the sum of these four.
  int64_t origin(const Sweep& sweep) const;
  IndexMap groups(int64_t count) const;
  IndexMap pixels(const Sweep& sweep) const;
  IndexMap patch(const Sweep& sweep, int64_t group_channels) const;  // channels, then taps

 private:
  void copy_piece(const float* source, float* copy, int64_t line, Interval columns) const;

  int64_t batch_, channels_, block_;
  int64_t source_pitch_, source_channel_stride_ = 1, source_image_stride_;
  std::array<int64_t, 3> source_size_, first_{}, size_{}, stride_;
  int64_t image_stride_, block_stride_;
  bool is_copy_;
};

}  // namespace cotan::cpu

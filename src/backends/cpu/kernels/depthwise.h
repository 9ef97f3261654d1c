// Convolution with one channel in each group, or a few, with the channels across the lanes of a vector.
#pragma once

#include <vector>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/sliding_line.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

class Depthwise {
 public:
  /// It suits every depthwise shape, and some with narrow groups. That does not depend on the size of the image.
  static bool suits(const ConvolutionShape& shape, ConvolutionPass pass);

  Depthwise(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads);
  const char* name() const { return group_ == 1 ? "depthwise" : "narrow groups"; }
  int64_t scratch_floats() const { return threads_ * worker_floats() + (weights_are_packed_ ? 0 : packed_floats()); }
  int64_t packed_floats() const { return round_up(channels_, lanes_) * channel_weights(); }
  void pack_weights(const void* weights, float* packed) const;
  void unpack_weights(const float* packed, void* weights) const;
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, float* scratch) const;

 private:
  /// Of a line among those of a sweep.
  struct LinePlace {
    int64_t image, z, y;
  };

  int64_t channel_weights() const { return group_ * kernel_taps(shape_.window); }
  int64_t worker_floats() const;
  template <class Body>
  void for_each_filter(const Body& body) const;
  int64_t block_count(int64_t lines) const;
  SlidingLine line_at(const Sweep& sweep, LinePlace place, Interval channels, const float* source, const float* weights,
                      float* result, const Epilogue& epilogue, TapRow* rows) const;

  ConvolutionShape shape_;
  std::vector<Sweep> sweeps_;
  bool is_forward_, weights_are_packed_;
  int threads_;
  Isa isa_;
  std::vector<LineKernel> kernels_;  // one for each sweep
  int64_t channels_, group_, lanes_;
  int64_t grain_;  // of the blocks of channels: whole groups, and whole cache lines
};

}  // namespace cotan::cpu

// Convolution with one input and one output channel in each group, with the channels across the lanes of a vector.
#pragma once

#include <vector>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/sweep.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

class Depthwise {
 public:
  Depthwise(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads);
  const char* name() const { return "depthwise"; }
  int64_t scratch_floats() const { return weights_are_packed_ ? 0 : packed_floats(); }
  int64_t packed_floats() const { return kernel_taps(shape_.window) * shape_.groups; }
  void pack_weights(const void* weights, float* packed) const;
  void unpack_weights(const float* packed, void* weights) const;
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, float* scratch) const;

 private:
  ConvolutionShape shape_;
  std::vector<Sweep> sweeps_;
  bool weights_are_packed_;
  int threads_;
  Isa isa_;
};

class DepthwiseWeightGradient {
 public:
  DepthwiseWeightGradient(const ConvolutionShape& shape, int threads);
  const char* name() const { return "depthwise"; }
  int64_t scratch_floats() const { return parts_ * part_floats_; }
  void run(const float* x, const float* dy, float* dweights, float* scratch) const;

 private:
  ConvolutionShape shape_;
  int parts_;  // of the lines of dy, each with sums of its own
  int64_t part_floats_;
  Isa isa_;
};

}  // namespace cotan::cpu

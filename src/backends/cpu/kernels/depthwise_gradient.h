// The weights' gradient of a convolution with one input and one output channel in each group.
#pragma once

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

class DepthwiseWeightGradient {
 public:
  DepthwiseWeightGradient(const ConvolutionShape& shape, int threads);
  const char* name() const { return "depthwise"; }
  int64_t scratch_floats() const { return parts_ * part_floats_; }
  void run(const float* x, const float* dy, float* dweights, float* scratch) const;

 private:
  ConvolutionShape shape_;
  int parts_;  // of the lines of dy, each with sums of its own: [taps, channels], padded to whole cache lines
  int64_t pitch_, part_floats_;
  Isa isa_;
};

}  // namespace cotan::cpu

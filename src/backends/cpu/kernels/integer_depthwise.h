// Integer convolution with one input channel in each group. For several outputs, that channel is first repeated.
#pragma once

#include "backends/cpu/kernels/integer_convolution.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

class IntegerDepthwise {
 public:
  IntegerDepthwise(const IntegerConvolutionShape& shape, int threads);

  const char* name() const { return "depthwise"; }
  size_t scratch_bytes() const { return repeated_start() + repeated_bytes_; }
  /// Packed weights are [taps, channels], and unsigned.
  int64_t packed_bytes() const { return kernel_taps(shape_.window) * shape_.groups; }
  void pack_weights(const void* weights, void* packed) const;
  void unpack_weights(const void* packed, void* weights) const;
  void run(IntegerOperands operands, void* y, const IntegerEpilogue& epilogue, void* scratch) const;

 private:
  int64_t repeated_start() const;
  const void* repeat_channels(const void* x, void* scratch) const;

  IntegerConvolutionShape shape_;  // once the channels are repeated
  int64_t repeats_, repeated_bytes_ = 0;
  Isa isa_;
  int workers_ = 1;
  int64_t pixels_, slabs_, blocks_ = 0;
  int64_t longest_line_ = 0;  // of results that are summed at once
  // A worker's scratch is its weights, then its sums, then its stacks. The repeated input follows the workers'.
  int64_t sums_start_ = 0, stacks_start_ = 0, worker_bytes_ = 0;
};

}  // namespace cotan::cpu

// Exact convolution of 8-bit integers, laid out as in convolution.h. Padding holds the zero point.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/integer_epilogue.h"

namespace cotan::cpu {

struct IntegerConvolutionShape : ConvolutionShape {
  bool x_is_signed = false, weights_are_signed = true;
};

class IntegerConvolution {
 public:
  IntegerConvolution(const IntegerConvolutionShape& shape, int threads);

  size_t scratch_bytes() const;
  void run(const IntegerOperands& operands, void* y, const IntegerEpilogue& epilogue, void* scratch) const;

  /// The format depends on the weights' shape and the groups alone.
  int64_t packed_bytes() const;
  void pack_weights(const void* weights, void* packed) const;
  void unpack_weights(const void* packed, void* weights) const;
  const char* algorithm() const;

 private:
  struct Plan;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace cotan::cpu

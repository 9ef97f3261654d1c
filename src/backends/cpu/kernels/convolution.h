// Convolution and its two gradients, on channels-last activations.
//
// x is [batch, spatial..., in_channels], y is [batch, spatial..., out_channels], and the weights and their gradient are
// [out_channels, in_channels / groups, kernel...]. All are dense. An epilogue's rows are pixels and its columns
// channels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/window.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

struct ConvolutionShape {
  int64_t batch, in_channels, out_channels, groups;
  Window window;
};

constexpr bool is_depthwise(const ConvolutionShape& shape) {
  return shape.groups == shape.in_channels && shape.groups == shape.out_channels;
}

enum class ConvolutionPass {
  Forward,        // x to y
  InputGradient,  // dy to dx, which is also the transposed convolution
};

class Convolution {
 public:
  /// With `weights_are_packed`, `run` takes what `pack_weights` made, which suits frozen weights. Otherwise it takes
  /// the plain weights and packs them piece by piece in cache, which is quicker when they change between runs.
  ///
  /// Weights that are packed may be F16 or BF16, unless the convolution `is_depthwise`.
  Convolution(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads,
              DType weight_type = DType::F32);

  size_t scratch_bytes() const;
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, void* scratch) const;

  /// The memory that packed weights take, whatever their type.
  int64_t packed_floats() const;
  void pack_weights(const void* weights, float* packed) const;
  /// Whether packing keeps every weight. The input gradient of an image smaller than the stride does not.
  bool can_unpack() const;
  /// The inverse of packing, on the calling thread.
  void unpack_weights(const float* packed, void* weights) const;
  /// Plans with the same algorithm have the same packed weights if they differ only in batch or, forwards, in image
  /// size.
  const char* algorithm() const;

 private:
  struct Plan;
  std::shared_ptr<const Plan> plan_;
};

class ConvolutionWeightGradient {
 public:
  ConvolutionWeightGradient(const ConvolutionShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const float* x, const float* dy, float* dweights, void* scratch) const;
  const char* algorithm() const;

 private:
  struct Plan;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace cotan::cpu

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

namespace cotan::cpu {

struct ConvolutionShape {
  int64_t batch, in_channels, out_channels, groups;
  Window window;
};

enum class ConvolutionPass {
  Forward,        // x to y
  InputGradient,  // dy to dx, which is also the transposed convolution
};

class Convolution {
 public:
  /// With `weights_are_packed`, `run` takes what `pack_weights` made, which suits frozen weights. Otherwise it takes
  /// the plain weights and packs them piece by piece in cache, which is quicker when they change between runs.
  Convolution(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads);

  size_t scratch_bytes() const;
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, void* scratch) const;

  int64_t packed_floats() const;
  void pack_weights(const float* weights, float* packed) const;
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

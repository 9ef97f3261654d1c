// Convolution and its two gradients, on channels-last activations.
//
// x is [batch, spatial..., in_channels], y is [batch, spatial..., out_channels], and the weights and their gradient are
// [out_channels, in_channels / groups, kernel...]. All are dense, unless a forward pass is given a layout. An
// epilogue's rows are pixels and its columns channels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/window.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

/// Where the images of a forward pass lie, if they have several lines.
struct ImageLayout {
  /// An image may be some of the channels of a wider one: these are the floats from one pixel to the next, or 0 if it
  /// is dense. An epilogue's residual is laid out as y is.
  int64_t x_pitch = 0, y_pitch = 0;
  /// x is [batch, in_channels, spatial...]. Only for a shape that `is_first_layer`.
  bool x_is_planar = false;

  bool operator==(const ImageLayout&) const = default;
};

struct ConvolutionShape {
  int64_t batch, in_channels, out_channels, groups;
  Window window;
  ImageLayout layout = {};

  constexpr int64_t x_pitch() const { return layout.x_pitch > 0 ? layout.x_pitch : in_channels; }
  constexpr int64_t y_pitch() const { return layout.y_pitch > 0 ? layout.y_pitch : out_channels; }
};

constexpr bool is_depthwise(const ConvolutionShape& shape) {
  return shape.groups == shape.in_channels && shape.groups == shape.out_channels;
}

/// Whether it reads the colours of a picture.
constexpr bool is_first_layer(const ConvolutionShape& shape) {
  return shape.groups == 1 && shape.in_channels <= 3 && !is_depthwise(shape);
}

enum class ConvolutionPass {
  Forward,        // x to y
  InputGradient,  // dy to dx, which is also the transposed convolution
};

/// Whether its groups are so narrow that it gets a kernel of their own. Such filters are small, and must be f32.
bool has_narrow_groups(const ConvolutionShape& shape, ConvolutionPass pass);

class Convolution {
 public:
  /// With `weights_are_packed`, `run` takes what `pack_weights` made, which suits frozen weights. Otherwise it takes
  /// the plain weights and packs them piece by piece in cache, which is quicker when they change between runs.
  ///
  /// Weights that are packed may be F16 or BF16, unless the convolution `has_narrow_groups`.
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
  /// Plans that differ only in batch and image size have the same packed weights if they have the same form.
  std::string packed_form() const;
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

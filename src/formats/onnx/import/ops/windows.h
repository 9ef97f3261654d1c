// The attributes that convolutions and pools share.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

inline constexpr std::string_view kConvAttributes = "auto_pad dilations group kernel_shape pads strides";

/// Each list has an entry for each spatial axis, and `padding` has all befores and then all afters.
struct Window {
  Ints size, stride, dilation, padding;

  size_t rank() const { return size.size(); }
  /// The distance that a dilated window covers.
  int64_t extent(size_t axis) const { return (size[axis] - 1) * dilation[axis] + 1; }
  /// How many places the window takes on an axis of that length.
  int64_t positions(size_t axis, int64_t length) const {
    return (length + padding[axis] + padding[rank() + axis] - extent(axis)) / stride[axis] + 1;
  }
};

/// The sizes after the first two.
Ints spatial_sizes(const Call& op, const Shape& shape);
/// The axes of the first input that have those sizes.
Ints spatial_axes(const Call& op);

/// The spatial sizes of a convolution's weights, which a `kernel_shape` must agree with.
Ints kernel_sizes(const Call& op, const Value& weights);

/// Reads strides, dilations and pads, and resolves `auto_pad` against an input with these spatial sizes.
Window read_window(const Call& op, const Ints& size, const Ints& input);

ConvOptions conv_options(const Call& op, const Value& x, const Value& weights);
PoolOptions pool_options(const Call& op);

}  // namespace cotan::onnx

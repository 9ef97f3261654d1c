// The geometry that convolutions and pools share.
#pragma once

#include "ops/op.h"

namespace cotan {

/// Fills in the defaults of a builder's options, for a window of these sizes, and checks them.
WindowAttributes make_window(const Ints& window, const Ints& stride, const Ints& padding, const Ints& dilation,
                             const Check& check);
/// One entry for each of `count` spatial axes, from none, one or that many.
Ints per_axis(const Ints& given, int count, int64_t absent, std::string_view role, const Check& check);

/// How far the window reaches along a spatial axis, dilation included.
int64_t reach(const WindowAttributes& window, int axis);
/// The shape that sliding the window over `input` gives, with the channels unchanged.
Shape slide(const WindowAttributes& window, const Shape& input, const Check& check);
Shape spatial_shape(const WindowAttributes& window, const Shape& shape);

/// `count` neighbouring outputs, and the inputs that one position of the window pairs them with, `stride.back()` apart.
/// All three positions are flat over the spatial axes.
struct Run {
  int64_t tap, output, input, count;
};
/// Every pairing that is not padding. Each output meets its taps in row-major order.
std::vector<Run> runs_of(const WindowAttributes& window, const Shape& input, const Shape& output);

/// For plain evaluation, which works on [N, C, ...] in either layout.
std::vector<double> read_channels_first(const WindowAttributes& window, const Tensor& x);
Tensor store_channels_first(const WindowAttributes& window, const std::vector<double>& values, const TensorType& type);

}  // namespace cotan

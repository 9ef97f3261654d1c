// cotan's own kernels for convolutions in which each channel is a group.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// Of the `BackendOp` that stands for such a convolution or one of its adjoints, channels-last. Its weights are
/// [1, window..., C]. Their gradient comes as f32 [parts, window..., C], which is still to be summed over its first
/// axis.
struct DepthwiseAttributes {
  OpKind kind;
  WindowAttributes window;
};
std::string describe(const DepthwiseAttributes& depthwise);

/// Whether the kernels take the convolution from x to y, and so its adjoints.
bool is_plain_depthwise(const WindowAttributes& window, const TensorType& x, const TensorType& y);
int64_t count_gradient_parts(const WindowAttributes& window, const Shape& y);

/// It also runs the step's epilogue.
void lower_depthwise(Site& site);

}  // namespace cotan::cuda

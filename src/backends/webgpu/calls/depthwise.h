// Convolutions in which each channel is a group. They have too little to share for the tiled product.
#pragma once

#include "backends/webgpu/site.h"

namespace cotan::webgpu {

/// Gives each such `BackendOp` of `fit_calls` its weights as [window..., 1, C], so that channels are neighbours.
Graph turn_depthwise_weights(const Graph& graph);

/// Of a convolution from x to y, both channels-last.
inline bool is_depthwise(const WindowAttributes& window, const Shape& x, const Shape& y) {
  return x[-1] == window.groups && y[-1] == window.groups;
}

/// The shader has `define_window` and `kGroups`. It also runs the step's epilogue.
void lower_depthwise(Site& site, Shader shader);

}  // namespace cotan::webgpu

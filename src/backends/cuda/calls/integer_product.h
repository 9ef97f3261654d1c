// Exact products and convolutions of 8-bit integers.
#pragma once

#include "backends/cuda/site.h"
#include "ops/op.h"

namespace cotan::cuda {

/// Of the `BackendOp` (left, right, left's zeros, right's zeros) that stands for an `IntegerMatMul` or a channels-last
/// `IntegerConv`. The right factor has the depth last. A factor has one zero, or one for each of its lines.
struct IntegerProductAttributes {
  std::optional<WindowAttributes> window;
};
std::string describe(const IntegerProductAttributes& product);

bool can_multiply_integers(const Node& node, const Types& operands);
/// Leaves neither of the two ops. A convolution with small groups, such as a depthwise one, becomes one in f32.
Graph fit_integers(const Graph& graph);
/// It also runs the step's epilogue.
void lower_integer_product(Site& site);

}  // namespace cotan::cuda

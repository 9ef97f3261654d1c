// Counts the products in each `BackendOp`.
#include "backends/cuda/work.h"

#include "backends/cuda/calls/adapted_gate.h"
#include "backends/cuda/calls/depthwise.h"
#include "backends/cuda/calls/integer_product.h"
#include "backends/cuda/calls/product_sum.h"
#include "backends/cuda/calls/projection.h"
#include "compiler/work.h"

namespace cotan::cuda {

double flops_of(const Node& node, const Types& operands) {
  const Shape& result = node.results[0].shape;
  const auto with_depth = [&](int64_t depth) { return 2.0 * result.element_count() * depth; };
  if (const auto* depthwise = find_attributes<DepthwiseAttributes>(node))
    return convolution_flops(depthwise->kind, depthwise->window, operands, result);
  if (const auto* product = find_attributes<IntegerProductAttributes>(node)) {
    return product->window ? convolution_flops(OpKind::Conv, *product->window, operands, result)
                           : with_depth(operands[0].shape[-1]);
  }
  if (const auto* projection = find_attributes<ProjectionAttributes>(node))
    return with_depth(operands[0].shape[-1] * (projection->gate ? 2 : 1));
  if (find_attributes<ProductSumAttributes>(node)) {
    int64_t depth = 0;
    for (size_t left = 0; left < operands.size(); left += 2) depth += operands[left].shape[-1];
    return with_depth(depth);
  }
  if (find_attributes<AdaptedGateAttributes>(node)) {
    constexpr int64_t kThinProducts = 5;
    return with_depth(kThinProducts * operands[kWideGateOperands].shape[-1]);
  }
  return least_flops(node, operands);
}

}  // namespace cotan::cuda

// Hands depthwise convolutions to cotan's own kernels, with the channels last in the weights too.
#include "backends/cuda/calls/depthwise.h"
#include "backends/cuda/rewrites.h"
#include "codegen/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

Value call_kernel(const Application& op, const Value& second, const TensorType& result) {
  const DepthwiseAttributes depthwise{op.node.kind, op.attributes<WindowAttributes>()};
  return append(op.graph, {.kind = OpKind::BackendOp,
                           .operands = {op[0].id(), second.id()},
                           .results = {result},
                           .attributes = make_attributes(depthwise)})[0];
}

Value weight_gradient(const Application& op) {
  const WindowAttributes& window = op.attributes<WindowAttributes>();
  Ints sizes = window.window;
  sizes.insert(sizes.begin(), count_gradient_parts(window, op[1].shape()));
  sizes.push_back(window.groups);
  const Value parts = call_kernel(op, op[1], {sizes, DType::F32});
  return cast(move_axis(sum(parts, {0}, {.keep_dims = true}), -1, 0), op.type().dtype);
}

}  // namespace

Graph fit_depthwise(const Graph& graph) {
  WeightCopies weights(0);
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    const auto suits = [&](const TensorType& x, const TensorType& y) {
      return is_plain_depthwise(op.attributes<WindowAttributes>(), x, y);
    };
    const OpKind kind = op.node.kind;
    if (kind == OpKind::ConvBackwardWeight && suits(op[0].type(), op[1].type())) return {weight_gradient(op)};
    if ((kind == OpKind::Conv && suits(op[0].type(), op.type())) ||
        (kind == OpKind::ConvBackwardInput && suits(op.type(), op[0].type())))
      return {call_kernel(op, weights.of(op[1]), op.type())};
    return {};
  });
}

}  // namespace cotan::cuda

// Hands depthwise convolutions to cotan's own kernels, with the channels last in the weights too.
#include "backends/cuda/calls/depthwise.h"
#include "backends/cuda/rewrites.h"
#include "codegen/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

/// A convolution with several outputs for each channel is a plain one on an image whose channels are repeated.
class Depthwise {
 public:
  Depthwise(const Application& op, const TensorType& x, const TensorType& y)
      : op_(op), window_(op.attributes<WindowAttributes>()), channels_(window_.groups), repeated_(x) {
    window_.groups = y.shape[-1];
    repeated_.shape = x.shape.with(-1, window_.groups);
    suits_ = channels_ > 1 && x.shape[-1] == channels_ && is_plain_depthwise(window_, repeated_, y);
  }

  bool suits() const { return suits_; }

  Value forward(const Value& weights) const { return call_kernel(repeat(op_[0]), weights, op_.type()); }

  Value input_gradient(const Value& weights) const {
    Value gradient = call_kernel(op_[0], weights, repeated_);
    if (multiplier() == 1) return gradient;
    return reshape_to(sum(reshape(gradient, {-1, multiplier()}), {1}), op_.type().shape);
  }

  Value weight_gradient() const {
    Ints sizes = window_.window;
    sizes.insert(sizes.begin(), count_gradient_parts(window_, op_[1].shape()));
    sizes.push_back(window_.groups);
    const Value parts = call_kernel(repeat(op_[0]), op_[1], {sizes, DType::F32});
    return cast(move_axis(sum(parts, {0}, {.keep_dims = true}), -1, 0), op_.type().dtype);
  }

 private:
  int64_t multiplier() const { return window_.groups / channels_; }

  Value repeat(const Value& x) const {
    if (multiplier() == 1) return x;
    const int64_t count = x.shape().element_count();
    return reshape_to(broadcast_to(reshape_to(x, {count, 1}), {count, multiplier()}), repeated_.shape);
  }

  Value call_kernel(const Value& first, const Value& second, const TensorType& result) const {
    return append(op_.graph, {.kind = OpKind::BackendOp,
                              .operands = {first.id(), second.id()},
                              .results = {result},
                              .attributes = make_attributes(DepthwiseAttributes{op_.node.kind, window_})})[0];
  }

  const Application& op_;
  WindowAttributes window_;
  int64_t channels_;
  TensorType repeated_;
  bool suits_;
};

}  // namespace

Graph fit_depthwise(const Graph& graph) {
  WeightCopies weights(0);
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (op.node.kind == OpKind::Conv) {
      if (const Depthwise own(op, op[0].type(), op.type()); own.suits()) return {own.forward(weights.of(op[1]))};
    } else if (op.node.kind == OpKind::ConvBackwardInput) {
      if (const Depthwise own(op, op.type(), op[0].type()); own.suits()) return {own.input_gradient(weights.of(op[1]))};
    } else if (op.node.kind == OpKind::ConvBackwardWeight) {
      if (const Depthwise own(op, op[0].type(), op[1].type()); own.suits()) return {own.weight_gradient()};
    }
    return {};
  });
}

}  // namespace cotan::cuda

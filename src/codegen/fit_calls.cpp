// Puts convolutions' weights channels-last, widens what is summed atomically, and settles ops on empty operands.
#include "codegen/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

bool is_empty(const Value& x) { return x.shape().element_count() == 0; }

/// A result that is not empty, from an operand that is. The schedule itself has those that are sums.
Values without_data(const Application& op) {
  switch (op.node.kind) {
    case OpKind::Scatter: return {op[0]};
    case OpKind::Gather:  // no index can be in range, which evaluating it reports
    case OpKind::ReduceMax:
    case OpKind::ReduceMin:
    case OpKind::WindowArgMax: {
      Tensors operands;
      for (const Value& operand : op.operands) operands.push_back(Tensor::zeros(operand.shape(), operand.dtype()));
      return {op.graph.constant(evaluate(op.node, operands)[0])};
    }
    default: return {};
  }
}

Values with_wide_sums(const Application& op) {
  if (op.attributes<IndexAttributes>().mode != ScatterMode::Add || accumulator_type(op[0].dtype()) == op[0].dtype())
    return {};
  return {cast(emit(OpKind::Scatter, {widen(op[0]), op[1], widen(op[2])}, op.node.attributes), op[0].dtype())};
}

/// Whether each output is a product of the weights with the input at the same place.
bool is_pointwise(const WindowAttributes& window) {
  const Ints ones(window.spatial_rank(), 1), zeros(window.spatial_rank(), 0);
  return window.window == ones && window.stride == ones && window.before == zeros && window.after == zeros &&
         window.groups == 1;
}

Value as_matmul(const Application& op) {
  const auto rows = [](const Value& image) { return reshape(image, {-1, image.shape()[-1]}); };
  if (op.node.kind == OpKind::ConvBackwardWeight)
    return reshape_to(matmul(transpose(rows(op[1])), rows(op[0])), op.type().shape);
  const Value weights = flatten(op[1], 1);
  return reshape_to(matmul(rows(op[0]), op.node.kind == OpKind::Conv ? transpose(weights) : weights), op.type().shape);
}

Value fit_convolution(const Application& op, WeightCopies& weights) {
  const WindowAttributes& window = op.attributes<WindowAttributes>();
  if (is_pointwise(window)) return as_matmul(op);
  const bool gives_weights = op.node.kind == OpKind::ConvBackwardWeight;
  TensorType type = op.type();
  if (gives_weights) {
    Ints sizes = type.shape.to_vector();
    std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
    type.shape = sizes;
  }
  const Value second = gives_weights ? op[1] : weights.of(op[1]);
  const Value result =
      append(op.graph, {.kind = OpKind::BackendOp,
                        .operands = {op[0].id(), second.id()},
                        .results = {type},
                        .attributes = make_attributes(ConvolutionAttributes{op.node.kind, window})})[0];
  return gives_weights ? move_axis(result, -1, 1) : result;
}

}  // namespace

std::string describe(const ConvolutionAttributes& convolution) {
  return fmt::format("{} {}", convolution.kind, describe(convolution.window));
}

// The copy is a cast, also to the same type, since a mere view would not be hoisted.
Value WeightCopies::of(const Value& weights) {
  Value& copy = copies_[weights.id()];
  if (copy) return copy;
  const Value source =
      weights.node().kind == OpKind::Cast ? weights.graph().value(weights.node().operands[0]) : weights;
  const Value moved = move_axis(source, axis_, -1);
  return copy = emit(OpKind::Cast, {moved}, nullptr, {{moved.shape(), weights.dtype()}});
}

Graph fit_calls(const Graph& graph) {
  WeightCopies weights(1);
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (op.type().shape.element_count() == 0) return {};
    if (std::ranges::any_of(op.operands, is_empty)) return without_data(op);
    switch (op.node.kind) {
      case OpKind::Scatter: return with_wide_sums(op);
      case OpKind::Conv:
      case OpKind::ConvBackwardInput:
      case OpKind::ConvBackwardWeight: return {fit_convolution(op, weights)};
      default: return {};
    }
  });
}

}  // namespace cotan

// The norms with a weight for each channel: group norm and batch norm, with backward ops.
#include "ir/bare.h"
#include "ops/family.h"
#include "ops/norms.h"

namespace cotan {
namespace {

int channel_axis(const Node& node, const Shape& x) {
  return attributes<NormAttributes>(node).channels_last ? x.rank() - 1 : 1;
}

/// Checks x and gamma, and gives the number of channels.
int64_t check_channels(const Node& node, const TensorType& x, const TensorType& gamma, const Check& check) {
  check.is_float(x);
  check(x.shape.rank() >= 2, "needs an input of [N,C,...], but was given {}", x.shape);
  const int64_t channels = x.shape[channel_axis(node, x.shape)], groups = attributes<NormAttributes>(node).groups;
  check(groups > 0 && channels % groups == 0, "{} channels do not divide into {} groups", channels, groups);
  check_norm_vector(gamma, channels, "gamma", check);
  return channels;
}

/// A vector of the channels, ready to meet the first operand.
Value per_channel(const Application& op, const Value& vector) {
  return along_axis(cast(vector, accumulator_type(op[0].dtype())), channel_axis(op.node, op[0].shape()), op[0].rank());
}

Ints other_axes(const Application& op) {
  Ints axes = all_axes(op[0].rank());
  axes.erase(axes.begin() + channel_axis(op.node, op[0].shape()));
  return axes;
}

Value scale_and_shift(const Application& op, const Value& normalized) {
  return cast(normalized * per_channel(op, op[1]) + per_channel(op, op[2]), op.type().dtype);
}

Values with_weight_gradients(const Application& op, const Value& dx, const Value& normalized) {
  const Value dy = widen(op[1]);
  return {cast(dx, op.type().dtype), cast(sum(dy * normalized, other_axes(op)), op[2].dtype()),
          cast(sum(dy, other_axes(op)), op[2].dtype())};
}

Types infer_forward(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  const int64_t channels = check_channels(node, operands[0], operands[1], check);
  check.has_type(operands[2], operands[1], "beta");
  if (node.kind == OpKind::GroupNorm) return {operands[0]};
  const TensorType statistic{{channels}, accumulator_type(operands[0].dtype)};
  return {operands[0], statistic, statistic};
}

Types infer_backward(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, node.kind == OpKind::GroupNormBackward ? 3 : 5, check);
  const int64_t channels = check_channels(node, operands[0], operands[2], check);
  check.has_type(operands[1], operands[0], "dy");
  for (size_t i = 3; i < operands.size(); ++i) check_norm_vector(operands[i], channels, "a statistic", check);
  return {operands[0], operands[2], operands[2]};
}

/// Applies layer norm, or its backward op, with each sample's group as a row.
Value on_groups(const Application& op, OpKind kind, Values operands) {
  const NormAttributes& norm = op.attributes<NormAttributes>();
  const int channels = channel_axis(op.node, op[0].shape());
  Shape shape;
  for (Value& operand : operands) {
    operand = move_axis(widen(operand), channels, 1);
    shape = operand.shape();
    operand = reshape_to(operand, {shape[0], norm.groups, shape.with(0, 1).element_count() / norm.groups});
  }
  return move_axis(reshape_to(emit(kind, operands, make_attributes(NormAttributes{norm.eps})), shape), 1, channels);
}

Values decompose_group_norm_backward(const Application& op) {
  const Value dx = on_groups(op, OpKind::LayerNormBackward, {op[0], widen(op[1]) * per_channel(op, op[2])});
  return with_weight_gradients(op, dx, on_groups(op, OpKind::LayerNorm, {op[0]}));
}

Values decompose_batch_norm(const Application& op) {
  const Normalized forward = normalize(op[0], other_axes(op), op.attributes<NormAttributes>().eps, true);
  return {scale_and_shift(op, forward.x), flatten(forward.mean), flatten(forward.variance)};
}

Values decompose_batch_norm_backward(const Application& op) {
  Normalized forward{.mean = per_channel(op, op[3]), .variance = per_channel(op, op[4])};
  forward.inverse_deviation = rsqrt(forward.variance + op.attributes<NormAttributes>().eps);
  forward.x = (widen(op[0]) - forward.mean) * forward.inverse_deviation;
  // Gamma is constant over the reduced axes, so the two sums here are the weights' gradients too.
  const Value dx = normalize_backward(forward, widen(op[1]), other_axes(op)) * per_channel(op, op[2]);
  return with_weight_gradients(op, dx, forward.x);
}

/// The weights that were given, or constants where they are null.
Value or_constant(const Value& weights, const Value& other, const Value& x, Scalar absent, const Check& check) {
  check(x.rank() >= 2, "needs an input of [N,C,...], but was given {}", x.shape());
  if (!weights) return x.graph().full({x.shape()[1]}, absent, (other ? other : x).dtype());
  check(is_bare(weights) || weights.dtype() == x.dtype() || weights.dtype() == accumulator_type(x.dtype()),
        "types differ: {} and {}", x.type(), weights.type());
  return weights;
}

Values emit_forward(OpKind kind, const Value& x, const Value& gamma, const Value& beta, const NormAttributes& norm) {
  const Check check(op_of(kind).name, x);
  return emit_all(kind, {x, or_constant(gamma, beta, x, 1, check), or_constant(beta, gamma, x, 0, check)},
                  make_norm_attributes(norm, check));
}

Values emit_group_norm_backward(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options) {
  const Check check("group_norm_backward", x);
  return emit_all(OpKind::GroupNormBackward, {x, dy, or_constant(gamma, {}, x, 1, check)},
                  make_norm_attributes({options.eps, options.groups}, check));
}

}  // namespace

Ops channel_norm_ops() {
  return {
      {.kind = OpKind::GroupNorm,
       .name = "group_norm",
       .infer = infer_forward,
       .decompose =
           [](const Application& op) { return Values{scale_and_shift(op, on_groups(op, OpKind::LayerNorm, {op[0]}))}; },
       .backward =
           [](const Application& op, const Value& dy) {
             return emit_all(OpKind::GroupNormBackward, {op[0], dy, op[1]}, op.node.attributes);
           },
       .batch = [](const Application& op, const Mapped& mapped,
                   int64_t size) { return batch_into_samples(op, mapped, size, 1); }},
      {.kind = OpKind::GroupNormBackward,
       .name = "group_norm_backward",
       .is_backward = true,
       .infer = infer_backward,
       .decompose = decompose_group_norm_backward},
      {.kind = OpKind::BatchNorm,
       .name = "batch_norm",
       .infer = infer_forward,
       .decompose = decompose_batch_norm,
       .backward =
           [](const Application& op, const Value& dy) {
             return emit_all(OpKind::BatchNormBackward, {op[0], dy, op[1], op.results[1], op.results[2]},
                             op.node.attributes);
           }},
      {.kind = OpKind::BatchNormBackward,
       .name = "batch_norm_backward",
       .is_backward = true,
       .infer = infer_backward,
       .decompose = decompose_batch_norm_backward},
  };
}

Value group_norm(const Value& x, const Value& gamma, const Value& beta, GroupNormOptions options) {
  return emit_forward(OpKind::GroupNorm, x, gamma, beta, {options.eps, options.groups})[0];
}
Value group_norm_backward_input(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options) {
  return emit_group_norm_backward(x, gamma, dy, options)[0];
}
Value group_norm_backward_gamma(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options) {
  return emit_group_norm_backward(x, gamma, dy, options)[1];
}
Value group_norm_backward_beta(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options) {
  return emit_group_norm_backward(x, gamma, dy, options)[2];
}

BatchNormResults batch_norm_training(const Value& x, const Value& gamma, const Value& beta, BatchNormOptions options) {
  const Values results = emit_forward(OpKind::BatchNorm, x, gamma, beta, {options.eps});
  return {results[0], results[1], results[2]};
}

Value batch_norm(const Value& x, const Value& gamma, const Value& beta, const Value& mean, const Value& variance,
                 BatchNormOptions options) {
  const Check check("batch_norm", x);
  check.is_float(x.type());
  check(x.rank() >= 2, "needs an input of [N,C,...], but was given {}", x.shape());
  const auto channels = [&](const Value& vector, std::string_view role) {
    check_norm_vector(vector.type(), x.shape()[1], role, check);
    return along_axis(cast(vector, accumulator_type(x.dtype())), 1, x.rank());
  };
  Value scale = rsqrt(channels(variance, "the variance") + options.eps);
  if (gamma) scale = scale * channels(gamma, "gamma");
  const Value y = (widen(x) - channels(mean, "the mean")) * scale;
  return cast(beta ? y + channels(beta, "beta") : y, x.dtype());
}

}  // namespace cotan

// The norms over the last axis: layer norm, RMS norm and their adaptive form, with backward ops.
#include "ops/norms.h"

#include "ir/bare.h"
#include "ops/family.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

bool centers(OpKind kind) { return kind == OpKind::LayerNorm || kind == OpKind::LayerNormBackward; }
OpKind backward_kind(OpKind kind) { return centers(kind) ? OpKind::LayerNormBackward : OpKind::RmsNormBackward; }

Types infer_row_norm(const Node& /*node*/, const Types& operands, const Check& check) {
  check(!operands.empty() && operands.size() <= 3, "takes 1 to 3 operands");
  check.is_float(operands[0]);
  for (size_t i = 1; i < operands.size(); ++i) {
    check_norm_vector(operands[i], operands[0].shape[-1], i == 1 ? "gamma" : "beta", check);
    check(operands[i].dtype == operands[1].dtype, "gamma and beta differ: {} and {}", operands[1], operands[i]);
  }
  return {operands[0]};
}

Values decompose_row_norm(const Application& op) {
  Value y = normalize(op[0], {-1}, op.attributes<NormAttributes>().eps, centers(op.node.kind)).x;
  if (op.operands.size() > 1) y = y * cast(op[1], y.dtype());
  if (op.operands.size() > 2) y = y + cast(op[2], y.dtype());
  return {cast(y, op.type().dtype)};
}

Values row_norm_cotangents(const Application& op, const Value& dy) {
  Values operands{op[0], dy};
  if (op.operands.size() > 1) operands.push_back(op[1]);
  Values cotangents = emit_all(backward_kind(op.node.kind), operands, op.node.attributes);
  cotangents.resize(op.operands.size());
  return cotangents;
}

Values batch_row_norm(const Application& op, const Mapped& mapped, int64_t /*size*/) {
  if (std::find(mapped.begin() + 1, mapped.end(), true) != mapped.end()) return {};
  return emit_all(op.node.kind, op.operands, op.node.attributes);
}

Types infer_row_norm_backward(const Node& /*node*/, const Types& operands, const Check& check) {
  check(operands.size() == 2 || operands.size() == 3, "takes 2 or 3 operands");
  const TensorType& x = operands[0];
  check.is_float(x);
  check.has_type(operands[1], x, "dy");
  const TensorType gamma = operands.size() == 3 ? operands[2] : TensorType{{x.shape[-1]}, x.dtype};
  check_norm_vector(gamma, x.shape[-1], "gamma", check);
  return {x, gamma, gamma};
}

Values decompose_row_norm_backward(const Application& op) {
  const Normalized forward = normalize(op[0], {-1}, op.attributes<NormAttributes>().eps, centers(op.node.kind));
  const Value dy = widen(op[1]);
  const Value dx = normalize_backward(forward, op.operands.size() > 2 ? dy * cast(op[2], dy.dtype()) : dy, {-1});
  const TensorType& gamma = op.node.results[1];
  return {cast(dx, op.type().dtype), cast(sum_to(dy * forward.x, gamma.shape), gamma.dtype),
          cast(sum_to(dy, gamma.shape), gamma.dtype)};
}

Op row_norm(OpKind kind, std::string_view name) {
  return {.kind = kind,
          .name = name,
          .infer = infer_row_norm,
          .decompose = decompose_row_norm,
          .backward = row_norm_cotangents,
          .batch = batch_row_norm};
}

Op row_norm_backward(OpKind kind, std::string_view name) {
  return {.kind = kind,
          .name = name,
          .is_backward = true,
          .infer = infer_row_norm_backward,
          .decompose = decompose_row_norm_backward};
}

/// Brings a builder's arguments to the node's form, with one axis to normalise.
class Rows {
 public:
  Rows(OpKind kind, const Value& x, NormOptions options) : check_(op_of(kind).name, x) {
    const int64_t axis = check_.axis(options.axis, x.rank());
    covered_ = std::span(x.shape().begin() + axis, x.shape().end());
    rows = flatten(x, axis);
    attributes = make_norm_attributes({options.eps}, check_);
  }

  const Shape& covered() const { return covered_; }

  Value weights(const Value& operand, std::string_view role) const {
    const Value given = meet(operand, accumulator_type(rows.dtype()), role);
    check_(given.dtype() == rows.dtype() || given.dtype() == accumulator_type(rows.dtype()), "{} is {}, but x is {}",
           role, given.type(), rows.dtype());
    check_broadcasts(with_rank(given, covered_.rank()).type(), covered_, role, check_);
    return flatten(broadcast_to(given, covered_));
  }

  Value rows;
  AttributesPtr attributes;

 private:
  Check check_;
  Shape covered_;
};

Value emit_row_norm(OpKind kind, const Value& x, const Value& gamma, const Value& beta, NormOptions options) {
  const Rows flat(kind, x, options);
  Values operands{flat.rows};
  if (gamma || beta) operands.push_back(flat.weights(gamma ? gamma : full_like(beta, 1), "gamma"));
  if (beta) operands.push_back(flat.weights(beta, "beta"));
  return reshape_like(emit(kind, operands, flat.attributes), x);
}

enum Gradient { kInput, kGamma, kBeta };

Value emit_row_norm_backward(OpKind kind, Gradient which, const Value& x, const Value& gamma, const Value& dy,
                             NormOptions options) {
  const Rows flat(kind, x, options);
  Check(op_of(kind).name, dy).has_type(dy.type(), x.type(), "dy");
  Values operands{flat.rows, reshape_like(dy, flat.rows)};
  if (gamma) operands.push_back(flat.weights(gamma, "gamma"));
  const Value gradient = emit_all(kind, operands, flat.attributes)[which];
  if (which == kInput) return reshape_like(gradient, x);
  return sum_to(reshape_to(gradient, flat.covered()), gamma ? gamma.shape() : flat.covered());
}

Types infer_ada_norm(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  for (const TensorType& operand : operands) check.is_float(operand);
  check(operands[0].shape.rank() > 0, "a scalar has no axis to normalise");
  check_broadcasts(operands[1], operands[0].shape, "scale", check);
  check_broadcasts(operands[2], operands[0].shape, "shift", check);
  return {operands[0]};
}

Types infer_ada_norm_backward(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 4, check);
  const Types forward{operands[0], operands[2], operands[3]};
  check.has_type(operands[1], infer_ada_norm(node, forward, check)[0], "dy");
  return forward;
}

OpKind inner_kind(const Application& op) {
  return op.attributes<NormAttributes>().ada_kind == AdaNormKind::LayerNorm ? OpKind::LayerNorm : OpKind::RmsNorm;
}

AttributesPtr inner_attributes(const Application& op) {
  return make_attributes(NormAttributes{op.attributes<NormAttributes>().eps});
}

Values decompose_ada_norm(const Application& op) {
  const Value normalized = emit(inner_kind(op), {widen(op[0])}, inner_attributes(op));
  const DType wide = normalized.dtype();
  return {cast(normalized * (cast(op[1], wide) + 1) + cast(op[2], wide), op.type().dtype)};
}

Values decompose_ada_norm_backward(const Application& op) {
  const Value x = widen(op[0]), dy = widen(op[1]);
  const Value normalized = emit(inner_kind(op), {x}, inner_attributes(op));
  const Value dx = emit(backward_kind(inner_kind(op)), {x, dy * (cast(op[2], dy.dtype()) + 1)}, inner_attributes(op));
  return {cast(dx, op[0].dtype()), cast(sum_to(dy * normalized, op[2].shape()), op[2].dtype()),
          cast(sum_to(dy, op[3].shape()), op[3].dtype())};
}

Values emit_ada_norm(OpKind kind, Values operands, AdaNormOptions options) {
  const Check check(op_of(kind).name, operands[0]);
  for (auto operand = operands.end() - 2; operand != operands.end(); ++operand) {
    *operand = meet(*operand, operands[0].dtype(), op_of(kind).name);
    check(operand->dtype() == operands[0].dtype(), "types differ: {} and {}", operands[0].type(), operand->type());
    *operand = with_rank(*operand, operands[0].rank());
  }
  return emit_all(kind, operands, make_norm_attributes({.eps = options.eps, .ada_kind = options.kind}, check));
}

}  // namespace

Normalized normalize(const Value& x, const Ints& axes, double eps, bool centers) {
  Normalized result;
  Value deviations = widen(x);
  if (centers) {
    // A large mean is rounded by more than small deviations can bear, so what is left of it is taken out again.
    const Value rough = stop_gradient(mean(deviations, axes, kKeep));
    deviations = deviations - rough;
    const Value rest = mean(deviations, axes, kKeep);
    deviations = deviations - rest;
    result.mean = rough + rest;
  }
  result.variance = mean(deviations * deviations, axes, kKeep);
  result.inverse_deviation = rsqrt(result.variance + eps);
  result.x = deviations * result.inverse_deviation;
  return result;
}

Value normalize_backward(const Normalized& forward, const Value& cotangent, const Ints& axes) {
  Value rest = cotangent - forward.x * mean(cotangent * forward.x, axes, kKeep);
  if (forward.mean) rest = rest - mean(cotangent, axes, kKeep);
  return rest * forward.inverse_deviation;
}

AttributesPtr make_norm_attributes(const NormAttributes& norm, const Check& check) {
  check(norm.eps >= 0, "eps is {}, but must not be negative", norm.eps);
  return make_attributes(norm);
}

void check_norm_vector(const TensorType& type, int64_t size, std::string_view role, const Check& check) {
  check.is_float(type);
  check.has_type(type, {{size}, type.dtype}, role);
}

std::string describe(const NormAttributes& norm) {
  return fmt::format("eps={}{}{}{}", norm.eps, norm.groups == 1 ? "" : fmt::format(" groups={}", norm.groups),
                     norm.channels_last ? " channels_last" : "", norm.ada_kind == AdaNormKind::RmsNorm ? " rms" : "");
}

Ops row_norm_ops() {
  return {
      row_norm(OpKind::LayerNorm, "layer_norm"),
      row_norm(OpKind::RmsNorm, "rms_norm"),
      row_norm_backward(OpKind::LayerNormBackward, "layer_norm_backward"),
      row_norm_backward(OpKind::RmsNormBackward, "rms_norm_backward"),
      {.kind = OpKind::AdaLayerNorm,
       .name = "ada_layer_norm",
       .infer = infer_ada_norm,
       .decompose = decompose_ada_norm,
       .backward =
           [](const Application& op, const Value& dy) {
             return emit_all(OpKind::AdaLayerNormBackward, {op[0], dy, op[1], op[2]}, op.node.attributes);
           },
       .batch = batch_leading},
      {.kind = OpKind::AdaLayerNormBackward,
       .name = "ada_layer_norm_backward",
       .is_backward = true,
       .infer = infer_ada_norm_backward,
       .decompose = decompose_ada_norm_backward,
       .batch = batch_leading},
  };
}

Value layer_norm(const Value& x, const Value& gamma, const Value& beta, NormOptions options) {
  return emit_row_norm(OpKind::LayerNorm, x, gamma, beta, options);
}
Value layer_norm_backward_input(const Value& x, const Value& gamma, const Value& dy, NormOptions options) {
  return emit_row_norm_backward(OpKind::LayerNormBackward, kInput, x, gamma, dy, options);
}
Value layer_norm_backward_gamma(const Value& x, const Value& gamma, const Value& dy, NormOptions options) {
  return emit_row_norm_backward(OpKind::LayerNormBackward, kGamma, x, gamma, dy, options);
}
Value layer_norm_backward_beta(const Value& x, const Value& gamma, const Value& dy, NormOptions options) {
  return emit_row_norm_backward(OpKind::LayerNormBackward, kBeta, x, gamma, dy, options);
}

Value rms_norm(const Value& x, const Value& gamma, NormOptions options) { return rms_norm(x, gamma, Value(), options); }
Value rms_norm(const Value& x, const Value& gamma, const Value& beta, NormOptions options) {
  return emit_row_norm(OpKind::RmsNorm, x, gamma, beta, options);
}
Value rms_norm_backward_input(const Value& x, const Value& gamma, const Value& dy, NormOptions options) {
  return emit_row_norm_backward(OpKind::RmsNormBackward, kInput, x, gamma, dy, options);
}
Value rms_norm_backward_gamma(const Value& x, const Value& gamma, const Value& dy, NormOptions options) {
  return emit_row_norm_backward(OpKind::RmsNormBackward, kGamma, x, gamma, dy, options);
}
Value rms_norm_backward_beta(const Value& x, const Value& gamma, const Value& dy, NormOptions options) {
  return emit_row_norm_backward(OpKind::RmsNormBackward, kBeta, x, gamma, dy, options);
}

Value ada_layer_norm(const Value& x, const Value& scale, const Value& shift, AdaNormOptions options) {
  return emit_ada_norm(OpKind::AdaLayerNorm, {x, scale, shift}, options)[0];
}

AdaNormGradients ada_layer_norm_backward(const Value& x, const Value& scale, const Value& shift, const Value& dy,
                                         AdaNormOptions options) {
  const Values gradients = emit_ada_norm(OpKind::AdaLayerNormBackward, {x, dy, scale, shift}, options);
  return {gradients[0], reshape_like(gradients[1], scale), reshape_like(gradients[2], shift)};
}

Value ada_layer_norm_backward_packed(const Value& x, const Value& scale, const Value& shift, const Value& dy,
                                     AdaNormOptions options) {
  const auto [dx, dscale, dshift] = ada_layer_norm_backward(x, scale, shift, dy, options);
  return concat({flatten(dx), flatten(dscale), flatten(dshift)});
}

}  // namespace cotan

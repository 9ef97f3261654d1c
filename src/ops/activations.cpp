// Activations and their backward ops. A kink is written as a selection, so that every transform agrees on its side.
#include <cmath>
#include <numbers>

#include "ops/family.h"

namespace cotan {
namespace {

using In = const Value&;
using Options = const ActivationAttributes&;

constexpr double kInverseSqrt2 = 1 / std::numbers::sqrt2;
constexpr double kNormalPeak = std::numbers::inv_sqrtpi * kInverseSqrt2;
constexpr double kGeluCubic = 0.044715;
constexpr double kGeluSaturation = 30;  // beyond this the gate is exactly 0 or 1 in f64, and the cube could overflow

Value clamp(In x, double low, double high) { return where(x <= low, low, where(x >= high, high, x)); }
Value inside(In x, double low, double high, const Operand& slope) {
  return where((x <= low) | (x >= high), full_like(x, 0), slope);
}
Value normal_cdf(In x) { return (erf(x * kInverseSqrt2) + 1) * 0.5; }
Value saturated(In x) { return clamp(x, -kGeluSaturation, kGeluSaturation); }
Value tanh_gate(In x) { return sigmoid(x * (x * x * kGeluCubic + 1) * (4 * kNormalPeak)); }
Value hard_gate(In x) { return clamp(x * (1.0 / 6) + 0.5, 0, 1); }

Value stable_softplus(In x) {
  const Value positive = x > 0;
  return where(positive, x, 0) + log1p(exp(where(positive, -x, x)));
}

Value gelu_tanh_slope(In x, Options /*options*/) {
  const Value near = saturated(x), gate = tanh_gate(near);
  return gate + near * gate * (1 - gate) * (near * near * (3 * kGeluCubic) + 1) * (4 * kNormalPeak);
}

Value silu_slope(In x, Options /*options*/) {
  const Value gate = sigmoid(x);
  return gate * (x * (1 - gate) + 1);
}

Value mish_slope(In x, Options /*options*/) {
  const Value gate = tanh(stable_softplus(x));
  return gate + x * sigmoid(x) * (1 - gate * gate);
}

Value square(In x) { return x * x; }

/// An activation is an op of its own, or a formula with its slope.
struct Definition {
  Activation kind;
  const char* name;
  std::optional<OpKind> op;
  Value (*value)(In x, Options options) = nullptr;
  Value (*slope)(In x, Options options) = nullptr;
  std::optional<double> alpha, beta;  ///< The defaults, for the options that it has.
};

const Definition& definition_of(Activation kind) {
  using enum Activation;
  // clang-format off
  static const Definition kDefinitions[] = {
      {Relu, "relu", OpKind::Relu},   {Sigmoid, "sigmoid", OpKind::Sigmoid}, {Tanh, "tanh", OpKind::Tanh},
      {Exp, "exp", OpKind::Exp},      {Log, "log", OpKind::Log},             {Sqrt, "sqrt", OpKind::Sqrt},
      {Neg, "neg", OpKind::Neg},      {Abs, "abs", OpKind::Abs},             {Rsqrt, "rsqrt", OpKind::Rsqrt},
      {Sin, "sin", OpKind::Sin},      {Cos, "cos", OpKind::Cos},             {Tan, "tan", OpKind::Tan},
      {Atan, "atan", OpKind::Atan},   {Erf, "erf", OpKind::Erf},             {Round, "round", OpKind::Round},
      {Ceil, "ceil", OpKind::Ceil},   {Sign, "sign", OpKind::Sign},          {Floor, "floor", OpKind::Floor},
      {Gelu, "gelu", {},
       [](In x, Options) { return x * normal_cdf(x); },
       [](In x, Options) { return normal_cdf(x) + x * exp(x * x * -0.5) * kNormalPeak; }},
      {GeluTanh, "gelu_tanh", {}, [](In x, Options) { return x * tanh_gate(saturated(x)); }, gelu_tanh_slope},
      {Silu, "silu", {}, [](In x, Options) { return x * sigmoid(x); }, silu_slope},
      {Mish, "mish", {}, [](In x, Options) { return x * tanh(stable_softplus(x)); }, mish_slope},
      {Reciprocal, "reciprocal", {}, [](In x, Options) { return 1 / x; }, [](In x, Options) { return -square(1 / x); }},
      {Softplus, "softplus", {}, [](In x, Options) { return stable_softplus(x); }, [](In x, Options) { return sigmoid(x); }},
      {LogSigmoid, "log_sigmoid", {},
       [](In x, Options) { return -stable_softplus(-x); },
       [](In x, Options) { return sigmoid(-x); }},
      {Softsign, "softsign", {},
       [](In x, Options) { return x / (abs(x) + 1); },
       [](In x, Options) { return square(1 / (abs(x) + 1)); }},
      {Elu, "elu", {},
       [](In x, Options o) { return where(x > 0, x, expm1(where(x > 0, 0, x)) * o.alpha); },
       [](In x, Options o) { return where(x > 0, 1, exp(where(x > 0, 0, x)) * o.alpha); }, 1.0},
      {LeakyRelu, "leaky_relu", {},
       [](In x, Options o) { return where(x > 0, x, x * o.alpha); },
       [](In x, Options o) { return where(x > 0, full_like(x, 1), o.alpha); }, 0.01},
      {HardSwish, "hard_swish", {},
       [](In x, Options) { return x * hard_gate(x); },
       [](In x, Options) { return hard_gate(x) + inside(x * (1.0 / 6) + 0.5, 0, 1, x * (1.0 / 6)); }},
      {HardSigmoid, "hard_sigmoid", {},
       [](In x, Options o) { return clamp(x * o.alpha + o.beta, 0, 1); },
       [](In x, Options o) { return inside(x * o.alpha + o.beta, 0, 1, o.alpha); }, 1.0 / 6, 0.5},
      {Clip, "clip", {},
       [](In x, Options o) { return clamp(x, o.alpha, o.beta); },
       [](In x, Options o) { return inside(x, o.alpha, o.beta, 1); }, 0.0, 6.0},
  };
  // clang-format on
  for (const Definition& definition : kDefinitions) {
    if (definition.kind == kind) return definition;
  }
  fail(ErrorKind::InvalidArgument, "there is no activation number {}", static_cast<int>(kind));
}

AttributesPtr settle(Activation kind, const ActivationOptions& options, const Value& x) {
  const Definition& definition = definition_of(kind);
  const Check check(definition.name, x);
  check(definition.alpha || !options.alpha, "has no alpha");
  check(definition.beta || !options.beta, "has no beta");
  ActivationAttributes settled{kind, options.alpha.value_or(definition.alpha.value_or(0)),
                               options.beta.value_or(definition.beta.value_or(0))};
  if (kind == Activation::Clip) settled.alpha = std::min(settled.alpha, settled.beta);  // crossed bounds give the upper
  return make_attributes(settled);
}

Values decompose_activation(const Application& op) {
  const auto& options = op.attributes<ActivationAttributes>();
  return {cast(definition_of(options.kind).value(widen(op[0]), options), op.type().dtype)};
}

Values decompose_activation_backward(const Application& op) {
  const auto& options = op.attributes<ActivationAttributes>();
  const Definition& definition = definition_of(options.kind);
  const Value x = widen(op[0]), dy = widen(op[1]);
  if (!definition.op) return {cast(dy * definition.slope(x, options), op.type().dtype)};
  if (definition.op == OpKind::Relu) return {relu_backward(op[0], op[1])};
  const Value y = emit(*definition.op, {x});
  const Value dx = op_of(*definition.op).jvp({op.graph, y.node(), {x}, {y}}, {dy});  // a scalar is its own transpose
  return {dx ? cast(dx, op.type().dtype) : full_like(op[0], 0)};
}

/// A clip's result is at a bound just where its input was at or beyond it, so the input need not be kept. That takes
/// bounds that no float type rounds, as relu6 has.
Values activation_cotangent(const Application& op, const Value& dy) {
  const auto& [kind, alpha, beta] = op.attributes<ActivationAttributes>();
  const auto is_exact = [](double bound) { return std::abs(bound) <= 256 && bound == std::round(bound); };
  const bool result_suffices = kind == Activation::Clip && is_exact(alpha) && is_exact(beta);
  return emit_all(OpKind::ActivationBackward, {result_suffices ? op.results[0] : op[0], dy}, op.node.attributes);
}

Op elementwise(OpKind kind, std::string_view name, decltype(Op::decompose) decompose,
               decltype(Op::backward) backward = nullptr) {
  return {.kind = kind,
          .name = name,
          .op_class = OpClass::Elementwise,
          .is_backward = backward == nullptr,
          .infer = infer_same_floats,
          .decompose = decompose,
          .backward = backward,
          .batch = batch_leading};
}

}  // namespace

std::string describe(const ActivationAttributes& activation) {
  const Definition& definition = definition_of(activation.kind);
  std::string text = definition.name;
  if (definition.alpha) text += fmt::format(" alpha={}", activation.alpha);
  if (definition.beta) text += fmt::format(" beta={}", activation.beta);
  return text;
}

Ops activation_ops() {
  return {
      // The result has the sign that the backward op needs, so the input need not be kept.
      elementwise(
          OpKind::Relu, "relu", [](const Application& op) { return Values{where(op[0] <= 0, 0, op[0])}; },
          [](const Application& op, const Value& dy) { return Values{relu_backward(op.results[0], dy)}; }),
      elementwise(OpKind::ReluBackward, "relu_backward",
                  [](const Application& op) { return Values{where(op[0] <= 0, 0, op[1])}; }),
      elementwise(OpKind::Activation, "activation", decompose_activation, activation_cotangent),
      elementwise(OpKind::ActivationBackward, "activation_backward", decompose_activation_backward),
  };
}

Value activation(Activation kind, const Value& x, const ActivationOptions& options) {
  AttributesPtr settled = settle(kind, options, x);
  const std::optional<OpKind> op = definition_of(kind).op;
  return op ? emit(*op, {x}) : emit(OpKind::Activation, {x}, std::move(settled));
}

Value activation_backward(Activation kind, const Value& x, const Value& dy, const ActivationOptions& options) {
  return emit(OpKind::ActivationBackward, {x, dy}, settle(kind, options, x));
}

Value relu(const Value& x) { return is_integer(x.dtype()) ? maximum(x, 0) : emit(OpKind::Relu, {x}); }
Value relu_backward(const Value& x, const Value& dy) { return emit(OpKind::ReluBackward, {x, dy}); }
Value gelu(const Value& x) { return activation(Activation::Gelu, x); }
Value gelu_tanh(const Value& x) { return activation(Activation::GeluTanh, x); }
Value silu(const Value& x) { return activation(Activation::Silu, x); }
Value softplus(const Value& x) { return activation(Activation::Softplus, x); }
Value elu(const Value& x, double alpha) { return activation(Activation::Elu, x, {alpha}); }
Value leaky_relu(const Value& x, double alpha) { return activation(Activation::LeakyRelu, x, {alpha}); }
Value hard_swish(const Value& x) { return activation(Activation::HardSwish, x); }
Value hard_sigmoid(const Value& x) { return activation(Activation::HardSigmoid, x); }
Value mish(const Value& x) { return activation(Activation::Mish, x); }
Value softsign(const Value& x) { return activation(Activation::Softsign, x); }
Value log_sigmoid(const Value& x) { return activation(Activation::LogSigmoid, x); }
Value clip(const Value& x, double low, double high) { return activation(Activation::Clip, x, {low, high}); }

}  // namespace cotan

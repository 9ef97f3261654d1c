// Raises the activations that are x times a gate, and softmax.
//
// max(x, 0) and log(1 + exp(x)) stay as they are: relu has another gradient at 0, and softplus does not overflow.
#include <numbers>

#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

constexpr double kInverseSqrt2 = 1 / std::numbers::sqrt2;
constexpr double kSqrt2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

bool is_activation(const Value& value, Activation kind, double alpha = 0, double beta = 0) {
  if (!is(value, OpKind::Activation)) return false;
  const auto& found = attributes<ActivationAttributes>(value.node());
  return found.kind == kind && is_close(found.alpha, alpha, value.dtype()) && is_close(found.beta, beta, value.dtype());
}

// Each gives the argument of its function, or a null value.

template <OpKind kKind>
Value argument_of(const Value& value) {
  return is(value, kKind) ? operand(value) : Value();
}
Value argument_of_hard_sigmoid(const Value& value) {
  return is_activation(value, Activation::HardSigmoid, 1.0 / 6, 0.5) ? operand(value) : Value();
}
Value argument_of_relu6(const Value& value) {
  return is_activation(value, Activation::Clip, 0, 6) ? operand(value) : Value();
}
Value argument_of_tanh_softplus(const Value& value) {
  return is(value, OpKind::Tanh) && is_activation(operand(value), Activation::Softplus) ? operand(operand(value))
                                                                                        : Value();
}

/// x * (scale * function(argument) + offset), where the argument is a polynomial in x.
struct Gated {
  Activation kind;
  Value (*argument_of_function)(const Value& value);
  double scale, offset;
  Cubic argument;
};

constexpr Gated kGated[] = {
    {Activation::Gelu, argument_of<OpKind::Erf>, 0.5, 0.5, {0, kInverseSqrt2}},
    {Activation::GeluTanh, argument_of<OpKind::Tanh>, 0.5, 0.5, {0, kSqrt2OverPi, 0, kSqrt2OverPi* kGeluCubic}},
    {Activation::Silu, argument_of<OpKind::Sigmoid>, 1, 0, {0, 1}},
    {Activation::HardSwish, argument_of_hard_sigmoid, 1, 0, {0, 1}},
    {Activation::HardSwish, argument_of_relu6, 1.0 / 6, 0, {3, 1}},
    {Activation::Mish, argument_of_tanh_softplus, 1, 0, {0, 1}},
};

bool matches(const Gated& form, const Value& x, const Affine& gate, double coefficient) {
  const auto is_near = [&](double value, double exact) { return is_close(value, exact, x.dtype()); };
  if (!is_near(gate.scale * coefficient, form.scale) || !is_near(gate.offset * coefficient, form.offset)) return false;
  const Value argument = form.argument_of_function(gate.core);
  const std::optional<Cubic> cubic = argument ? as_cubic(argument, x) : std::nullopt;
  return cubic && std::equal(cubic->begin(), cubic->end(), form.argument.begin(), is_near);
}

/// Whether `value` reduces `x` over its last axis alone, and takes each element once.
bool reduces_rows(const Value& value, OpKind kind, const Value& x) {
  return is(value, kind) && is_same(bare(operand(value), x.dtype()), x) && operand(value).shape() == x.shape() &&
         value.shape() == x.shape().with(-1, 1);
}

}  // namespace

Value raise_activation(const Value& root, const Uses& uses) {
  const auto [coefficient, factors] = as_product(root, uses);
  if (factors.size() != 2 || factors[0].exponent != 1 || factors[1].exponent != 1) return {};
  for (const size_t side : {0, 1}) {
    const Value& x = factors[side].base;
    if (x.type() != root.type()) continue;
    const Affine gate = as_affine(factors[1 - side].base);
    for (const Gated& form : kGated) {
      if (matches(form, x, gate, coefficient)) return activation(form.kind, x);
    }
  }
  return {};
}

// Only the form that subtracts the maximum, since the other overflows where softmax does not.
Value raise_softmax(const Value& root, const Uses& uses) {
  auto [coefficient, factors] = as_product(root, uses);
  if (coefficient != 1 || factors.size() != 2 || root.rank() == 0) return {};
  if (factors[0].exponent < 0) std::swap(factors[0], factors[1]);
  const Value &weights = factors[0].base, &total = factors[1].base;
  if (factors[0].exponent != 1 || factors[1].exponent != -1 || !is(weights, OpKind::Exp) ||
      weights.type() != root.type() || !reduces_rows(total, OpKind::ReduceSum, weights) ||
      !is(operand(weights), OpKind::Sub)) {
    return {};
  }
  const Value x = operand(operand(weights), 0), shift = bare(operand(operand(weights), 1));
  return reduces_rows(skip(OpKind::StopGradient, shift), OpKind::ReduceMax, x) ? softmax(x) : Value();
}

}  // namespace cotan

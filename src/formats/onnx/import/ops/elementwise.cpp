// Importers for arithmetic, logic and comparisons.
#include <cmath>

#include "cotan/numerics.h"
#include "formats/onnx/import/ops/losses.h"

namespace cotan::onnx {
namespace {

template <Value (*function)(const Value&)>
Value unary(const Call& op) {
  return function(op[0]);
}

template <Value (*function)(const Operand&, const Operand&)>
Value binary(const Call& op) {
  return function(op[0], op[1]);
}

template <Value (*function)(const Operand&, const Operand&)>
Value variadic(const Call& op) {
  Value result = op[0];
  for (size_t i = 1; i < op.input_count(); ++i) result = function(result, op[i]);
  return result;
}

/// Partial sums may overflow 16 bits where the result does not.
Value wide_sum(const Call& op) {
  Value total;
  for (const Value& term : op.tensors()) total = add_optional(total, widen(term));
  return total;
}

Value is_inf(const Call& op) {
  Value result = op.graph.full(op[0].shape(), false, DType::Bool);
  if (op.flag("detect_positive", true)) result = result | equal(op[0], INFINITY);
  if (op.flag("detect_negative", true)) result = result | equal(op[0], -INFINITY);
  return result;
}

/// The exponent may have any type, and the result has the base's.
Value power(const Call& op) {
  const DType base = op[0].dtype(), exponent = op[1].dtype();
  if (base == exponent || (is_integer(base) && is_integer(exponent))) return pow(op[0], cast(op[1], base));
  const DType common = is_float(base) ? accumulator_type(base) : DType::F64;
  return cast(pow(cast(op[0], common), cast(op[1], common)), base);
}

Value clip_to_bounds(const Call& op) {
  const Value& x = op[0];
  op.check_spelling("min", 11, 1);
  op.check_spelling("max", 11, 2);
  if (op.opset < 11) return clip(x, op.real("min", -INFINITY), op.real("max", INFINITY));
  const auto constant_bound = [&](size_t input, double absent) {
    return op.has_input(input) ? fill_value(op[input]) : std::optional<Scalar>(absent);
  };
  const std::optional<Scalar> low = constant_bound(1, -INFINITY), high = constant_bound(2, INFINITY);
  if (is_float(x.dtype()) && low && high && low->as<double>() < high->as<double>()) {
    return clip(x, low->as<double>(), high->as<double>());
  }
  const Value raised = op.has_input(1) ? maximum(x, op[1]) : x;
  return op.has_input(2) ? minimum(raised, op[2]) : raised;
}

/// Unless it truncates, even a result of zero has the divisor's sign.
Value modulo(const Call& op) {
  if (op.flag("fmod")) return fmod(op[0], op[1]);
  Value rest = remainder(op[0], op[1]);
  if (!is_float(rest.dtype())) return rest;
  const Value fixed = stop_gradient(rest);  // a zero less itself is +0, and keeps its slope
  return where(equal(rest, 0) & (op[1] < 0), -(fixed - rest), where(equal(rest, 0), rest - fixed, rest));
}

constexpr Importer kImporters[] = {
    {"Abs", unary<abs>},
    {"Acos", unary<acos>},
    {"Acosh", unary<acosh>},
    {"Add", binary<(operator+)>, "a b"},
    {"And", binary<(operator&)>, "a b"},
    {"Asin", unary<asin>},
    {"Asinh", unary<asinh>},
    {"Atan", unary<atan>},
    {"Atanh", unary<atanh>},
    {"BitShift",
     [](const Call& op) { return op.choice("direction", {"LEFT", "RIGHT"}) ? op[0] >> op[1] : op[0] << op[1]; }, "a b",
     "direction"},
    {"BitwiseAnd", binary<(operator&)>, "a b"},
    {"BitwiseNot", unary<(operator~)>},
    {"BitwiseOr", binary<(operator|)>, "a b"},
    {"BitwiseXor", binary<(operator^)>, "a b"},
    {"Ceil", unary<ceil>},
    {"Clip", clip_to_bounds, "x min max", "max min"},
    {"Cos", unary<cos>},
    {"Cosh", unary<cosh>},
    {"Div", binary<(operator/)>, "a b"},
    {"Equal", binary<equal>, "a b"},
    {"Erf", unary<erf>},
    {"Exp", unary<exp>},
    {"Expm1", unary<expm1>},
    {"Floor", unary<floor>},
    {"Greater", [](const Call& op) { return op[0] > op[1]; }, "a b"},
    {"GreaterOrEqual", [](const Call& op) { return op[0] >= op[1]; }, "a b"},
    {"IsInf", is_inf, "x", "detect_negative detect_positive"},
    {"IsNaN", unary<is_nan>},
    {"Less", [](const Call& op) { return op[0] < op[1]; }, "a b"},
    {"LessOrEqual", [](const Call& op) { return op[0] <= op[1]; }, "a b"},
    {"Log", unary<precise_log>},
    {"Log1p", unary<log1p>},
    {"Max", variadic<maximum>, "..."},
    {"Mean", [](const Call& op) { return cast(wide_sum(op) / op.input_count(), op[0].dtype()); }, "..."},
    {"Min", variadic<minimum>, "..."},
    {"Mod", modulo, "a b", "fmod"},
    {"Mul", binary<(operator*)>, "a b"},
    {"Neg", unary<neg>},
    {"Not", unary<(operator~)>},
    {"Or", binary<(operator|)>, "a b"},
    {"Pow", power, "a b"},
    {"Reciprocal", unary<reciprocal>},
    {"Round", unary<round>},
    {"Sign", unary<sign>},
    {"Sin", unary<sin>},
    {"Sinh", unary<sinh>},
    {"Sqrt", unary<sqrt>},
    {"Sub", binary<(operator-)>, "a b"},
    {"Sum", [](const Call& op) { return cast(wide_sum(op), op[0].dtype()); }, "..."},
    {"Tan", unary<tan>},
    {"Tanh", unary<tanh>},
    {"Where", [](const Call& op) { return where(op[0], op[1], op[2]); }, "condition a b"},
    {"Xor", binary<(operator^)>, "a b"},
};

}  // namespace

Importers elementwise_importers() { return kImporters; }

}  // namespace cotan::onnx

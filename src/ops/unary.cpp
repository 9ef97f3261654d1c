// Elementwise primitives of one operand.
#include <cmath>
#include <numbers>

#include "ir/bare.h"
#include "ops/family.h"

namespace cotan {
namespace {

template <double (*kFunction)(double)>
Tensor evaluate_floats(const Node& node, const Tensors& operands) {
  std::vector<double> values = operands[0].to_vector<double>();
  for (double& value : values) value = kFunction(value);
  return store(values, node.results[0]);
}

template <const auto& kFunction>
Tensor evaluate_numbers(const Node& node, const Tensors& operands) {
  return in_wide_type(operands[0].dtype(), [&]<class T>(T) {
    std::vector<T> values = operands[0].to_vector<T>();
    for (T& value : values) value = kFunction(value);
    return store(values, node.results[0]);
  });
}

Types infer_number(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check(operands[0].dtype != DType::Bool, "needs numbers, but was given {}", operands[0]);
  return operands;
}

using Derivative = Value (*)(const Value& x, const Value& y, const Value& tangent);

template <Derivative kDerivative>
Value unary_jvp(const Application& op, const Values& tangents) {
  return kDerivative(op[0], op.results[0], tangents[0]);
}

Op unary(OpKind kind, std::string_view name, decltype(Op::infer) infer, decltype(Op::evaluate) evaluate,
         decltype(Op::jvp) jvp, decltype(Op::transpose) transpose = nullptr) {
  return {.kind = kind,
          .name = name,
          .op_class = OpClass::Elementwise,
          .infer = infer,
          .evaluate = evaluate,
          .jvp = jvp,
          .transpose = transpose,
          .batch = batch_leading};
}

template <double (*kFunction)(double), Derivative kDerivative>
Op smooth(OpKind kind, std::string_view name) {
  return unary(kind, name, infer_same_floats, evaluate_floats<kFunction>, unary_jvp<kDerivative>);
}

template <double (*kFunction)(double)>
Op stepwise(OpKind kind, std::string_view name) {
  return unary(kind, name, infer_same_floats, evaluate_floats<kFunction>, zero_jvp);
}

constexpr auto kNegate = []<class T>(T x) { return std::is_integral_v<T> ? plain::kSub(T{}, x) : -x; };
constexpr auto kAbs = []<class T>(T x) { return x > T{} ? x : plain::kSub(T{}, x); };
constexpr auto kSign = []<class T>(T x) { return plain::kIsNan(x) ? x : T((x > T{}) - (T{} > x)); };

double plain_rsqrt(double x) { return 1 / std::sqrt(x); }
double plain_sigmoid(double x) { return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x)); }

using In = const Value&;
Value d_abs(In x, In /*y*/, In t) { return t * sign(x); }
Value d_exp(In /*x*/, In y, In t) { return t * y; }
Value d_expm1(In x, In /*y*/, In t) { return t * exp(x); }
Value d_log(In x, In /*y*/, In t) { return t / x; }
Value d_log1p(In x, In /*y*/, In t) { return t / (x + 1); }
Value d_rsqrt(In x, In y, In t) { return t * (y * -0.5 / x); }
Value d_sin(In x, In /*y*/, In t) { return t * cos(x); }
Value d_cos(In x, In /*y*/, In t) { return t * -sin(x); }
Value d_tan(In /*x*/, In y, In t) { return t * (y * y + 1); }
Value d_atan(In x, In /*y*/, In t) { return t / (x * x + 1); }
Value d_tanh(In /*x*/, In y, In t) { return t * (1 - y * y); }
Value d_sigmoid(In /*x*/, In y, In t) { return t * (y * (1 - y)); }
Value d_erf(In x, In /*y*/, In t) { return t * (exp(-(x * x)) * (2 * std::numbers::inv_sqrtpi)); }

Value d_sqrt(In /*x*/, In y, In t) {
  const Value at_zero = equal(y, 0);
  return t * where(at_zero, 0, 0.5 / where(at_zero, 1, y));  // the inner guard keeps the next derivative finite
}

Types infer_not(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check(!is_float(operands[0].dtype), "needs bool or integers, but was given {}", operands[0]);
  return operands;
}

Tensor evaluate_not(const Node& node, const Tensors& operands) {
  std::vector<uint64_t> values = operands[0].to_vector<uint64_t>();
  for (uint64_t& value : values) value = operands[0].dtype() == DType::Bool ? value ^ 1 : ~value;
  return store(values, node.results[0]);
}

Op cast_op() {
  return unary(
      OpKind::Cast, "cast",
      [](const Node& node, const Types& operands, const Check& check) {
        check_count(operands, 1, check);
        return Types{{operands[0].shape, stated_type(node, check).dtype}};
      },
      [](const Node& node, const Tensors& operands) { return operands[0].cast(node.results[0].dtype); }, linear_jvp,
      [](const Application& op, const Value& cotangent, size_t) { return cast(cotangent, op[0].dtype()); });
}

Value rounding(OpKind kind, const Value& x) { return is_integer(x.dtype()) ? x : emit(kind, {x}); }

}  // namespace

Ops unary_ops() {
  return {
      unary(OpKind::Neg, "neg", infer_number, evaluate_numbers<kNegate>, linear_jvp,
            [](const Application&, const Value& cotangent, size_t) { return -cotangent; }),
      unary(OpKind::Abs, "abs", infer_number, evaluate_numbers<kAbs>, unary_jvp<d_abs>),
      unary(OpKind::Sign, "sign", infer_number, evaluate_numbers<kSign>, zero_jvp),
      unary(OpKind::Not, "not", infer_not, evaluate_not, zero_jvp),
      cast_op(),
      smooth<std::exp, d_exp>(OpKind::Exp, "exp"),
      smooth<std::expm1, d_expm1>(OpKind::Expm1, "expm1"),
      smooth<std::log, d_log>(OpKind::Log, "log"),
      smooth<std::log1p, d_log1p>(OpKind::Log1p, "log1p"),
      smooth<std::sqrt, d_sqrt>(OpKind::Sqrt, "sqrt"),
      smooth<plain_rsqrt, d_rsqrt>(OpKind::Rsqrt, "rsqrt"),
      smooth<std::sin, d_sin>(OpKind::Sin, "sin"),
      smooth<std::cos, d_cos>(OpKind::Cos, "cos"),
      smooth<std::tan, d_tan>(OpKind::Tan, "tan"),
      smooth<std::atan, d_atan>(OpKind::Atan, "atan"),
      smooth<std::tanh, d_tanh>(OpKind::Tanh, "tanh"),
      smooth<plain_sigmoid, d_sigmoid>(OpKind::Sigmoid, "sigmoid"),
      smooth<std::erf, d_erf>(OpKind::Erf, "erf"),
      stepwise<std::floor>(OpKind::Floor, "floor"),
      stepwise<std::ceil>(OpKind::Ceil, "ceil"),
      stepwise<std::nearbyint>(OpKind::Round, "round"),
  };
}

Value cast(const Value& x, DType dtype) {
  if (is_bare(x)) return cast_bare(x, dtype);
  return x.dtype() == dtype ? x : emit(OpKind::Cast, {x}, nullptr, {{x.shape(), dtype}});
}

Value neg(const Value& x) { return emit(OpKind::Neg, {x}); }
Value operator-(const Value& x) { return neg(x); }
Value operator~(const Value& x) { return emit(OpKind::Not, {x}); }
Value abs(const Value& x) { return emit(OpKind::Abs, {x}); }
Value sign(const Value& x) { return emit(OpKind::Sign, {x}); }
Value exp(const Value& x) { return emit(OpKind::Exp, {x}); }
Value expm1(const Value& x) { return emit(OpKind::Expm1, {x}); }
Value log(const Value& x) { return emit(OpKind::Log, {x}); }
Value log1p(const Value& x) { return emit(OpKind::Log1p, {x}); }
Value sqrt(const Value& x) { return emit(OpKind::Sqrt, {x}); }
Value rsqrt(const Value& x) { return emit(OpKind::Rsqrt, {x}); }
Value sin(const Value& x) { return emit(OpKind::Sin, {x}); }
Value cos(const Value& x) { return emit(OpKind::Cos, {x}); }
Value tan(const Value& x) { return emit(OpKind::Tan, {x}); }
Value atan(const Value& x) { return emit(OpKind::Atan, {x}); }
Value tanh(const Value& x) { return emit(OpKind::Tanh, {x}); }
Value sigmoid(const Value& x) { return emit(OpKind::Sigmoid, {x}); }
Value erf(const Value& x) { return emit(OpKind::Erf, {x}); }
Value floor(const Value& x) { return rounding(OpKind::Floor, x); }
Value ceil(const Value& x) { return rounding(OpKind::Ceil, x); }
Value round(const Value& x) { return rounding(OpKind::Round, x); }
Value is_nan(const Value& x) { return not_equal(x, x); }

Value reciprocal(const Value& x) {
  Check("reciprocal", x).is_float(x.type());
  return 1 / x;
}

Value is_finite(const Value& x) {
  return is_float(x.dtype()) ? abs(x) < HUGE_VAL : x.graph().full(x.shape(), true, DType::Bool);
}

}  // namespace cotan

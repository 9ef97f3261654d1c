// Elementwise primitives of two operands, and select. The builders here make broadcasting explicit.
#include <cmath>

#include "ir/bare.h"
#include "ops/family.h"

namespace cotan {
namespace {

enum class Accepts { Anything, Numbers, Bits, Integers };

template <Accepts kAccepts, bool kCompares = false>
Types infer_binary(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  const TensorType& type = operands[0];
  check(type == operands[1], "operands differ: {} and {}", type, operands[1]);
  check(kAccepts != Accepts::Numbers || type.dtype != DType::Bool, "needs numbers, but was given {}", type);
  check(kAccepts != Accepts::Bits || !is_float(type.dtype), "needs bool or integers, but was given {}", type);
  check(kAccepts != Accepts::Integers || is_integer(type.dtype), "needs integers, but was given {}", type);
  return {{type.shape, kCompares ? DType::Bool : type.dtype}};
}

template <const auto& kFunction>
Tensor evaluate_binary(const Node& node, const Tensors& operands) {
  return in_wide_type(operands[0].dtype(), [&]<class T>(T) {
    std::vector<T> a = operands[0].to_vector<T>();
    const std::vector<T> b = operands[1].to_vector<T>();
    if constexpr (std::is_invocable_v<decltype(kFunction), T, T>) {
      for (size_t i = 0; i < a.size(); ++i) a[i] = kFunction(a[i], b[i]);
    }
    return store(a, node.results[0]);
  });
}

template <class T>
bool is_minus_one(T value) {
  return std::is_signed_v<T> && value == T(-1);
}

constexpr auto kDiv = []<class T>(T a, T b) {
  if (std::is_integral_v<T> && b == 0) return T{};
  return std::is_integral_v<T> && is_minus_one(b) ? plain::kSub(T{}, a) : a / b;
};

constexpr auto kRem = []<class T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 || is_minus_one(b) ? T{} : a % b;
  } else {
    return std::fmod(a, b);
  }
};

constexpr auto kPow = []<class T>(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (T{} > exponent && base != 1 && !is_minus_one(base)) return T{};  // a fraction, truncated
    T result = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, base = plain::kMul(base, base)) {
      if (bits & 1) result = plain::kMul(result, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
};

constexpr auto kAnd = []<std::integral T>(T a, T b) { return a & b; };
constexpr auto kOr = []<std::integral T>(T a, T b) { return a | b; };
constexpr auto kXor = []<std::integral T>(T a, T b) { return a ^ b; };
constexpr auto kShiftLeft = []<std::integral T>(T a, T b) { return uint64_t(b) < 64 ? T(uint64_t(a) << b) : T{}; };
constexpr auto kShiftRight = []<std::integral T>(T a, T b) { return uint64_t(b) < 64 ? a >> b : a >> 63 >> 1; };
constexpr auto kEqual = [](auto a, auto b) { return a == b; };
constexpr auto kLess = [](auto a, auto b) { return a < b; };
constexpr auto kLessEqual = [](auto a, auto b) { return a <= b; };

/// The tangent of operand 0 or 1 of a binary op, as its share of the result's.
using Partial = Value (*)(const Value& a, const Value& b, const Value& y, const Value& tangent);

template <Partial kByFirst, Partial kBySecond>
Value binary_jvp(const Application& op, const Values& tangents) {
  const Value first = tangents[0] ? kByFirst(op[0], op[1], op.results[0], tangents[0]) : Value();
  return add_optional(first, tangents[1] ? kBySecond(op[0], op[1], op.results[0], tangents[1]) : Value());
}

using In = const Value&;
Value unchanged(In /*a*/, In /*b*/, In /*y*/, In t) { return t; }
Value negated(In /*a*/, In /*b*/, In /*y*/, In t) { return -t; }
Value by_numerator(In /*a*/, In b, In /*y*/, In t) { return t / b; }
Value by_denominator(In /*a*/, In b, In y, In t) { return t * -(y / b); }
Value by_modulus(In a, In b, In y, In t) { return t * -round((a - y) / b); }
Value by_exponent(In a, In /*b*/, In y, In t) { return t * (y * log(where(equal(a, 0), 1, a))); }
Value unless_below(In a, In b, In /*y*/, In t) { return where(a < b, 0, where(equal(a, b), t * 0.5, t)); }
Value unless_above(In a, In b, In y, In t) { return unless_below(b, a, y, t); }

/// A root has the derivative 0 at 0, as sqrt has.
Value by_base(In a, In b, In /*y*/, In t) {
  const auto slope = [&](In base) { return b * pow(base, where(equal(b, 0), 1, b) - 1); };
  const std::optional<Scalar> exponent = fill_value(b);
  if (exponent && !(exponent->as<double>() > 0 && exponent->as<double>() < 1)) return t * slope(a);
  const Value at_kink = equal(a, 0) & (b > 0) & (b < 1);
  return t * where(at_kink, 0, slope(where(at_kink, 1, a)));  // the inner guard keeps the next derivative finite
}

template <Accepts kAccepts, const auto& kFunction, bool kCompares = false>
Op binary(OpKind kind, std::string_view name, decltype(Op::jvp) jvp = zero_jvp,
          decltype(Op::transpose) transpose = nullptr) {
  return {.kind = kind,
          .name = name,
          .op_class = OpClass::Elementwise,
          .infer = infer_binary<kAccepts, kCompares>,
          .evaluate = evaluate_binary<kFunction>,
          .jvp = jvp,
          .transpose = transpose,
          .batch = batch_leading};
}

Types infer_select(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  check.has_type(operands[0], {operands[1].shape, DType::Bool}, "the condition");
  check(operands[1] == operands[2], "operands differ: {} and {}", operands[1], operands[2]);
  return {operands[1]};
}

Tensor evaluate_select(const Node& node, const Tensors& operands) {
  const std::vector<uint8_t> condition = operands[0].to_vector<uint8_t>();
  return in_wide_type(operands[1].dtype(), [&]<class T>(T) {
    std::vector<T> a = operands[1].to_vector<T>();
    const std::vector<T> b = operands[2].to_vector<T>();
    for (size_t i = 0; i < a.size(); ++i) a[i] = condition[i] ? a[i] : b[i];
    return store(a, node.results[0]);
  });
}

Value transpose_select(const Application& op, const Value& cotangent, size_t operand) {
  return operand == 1 ? where(op[0], cotangent, 0) : where(op[0], 0, cotangent);
}

/// Two operands in one type and shape. Numbers and bare values take the type, and numbers stay bare beside those.
Values aligned(OpKind kind, const Operand& a, const Operand& b, Graph& graph, const Shape& least, const Check& check) {
  Values pair{a.value, b.value};
  if (a.value && b.value) {
    pair = unified(std::move(pair), op_of(kind).name);
    check(pair[0].dtype() == pair[1].dtype(), "types differ: {} and {}; cast one of them", a.value.type(),
          b.value.type());
  } else if (Value& lone = pair[a.value ? 0 : 1]; is_bare(lone) && is_integer(lone.dtype())) {
    const Scalar number = (a.value ? b : a).scalar;
    if (number.dtype() == DType::F64 && !fits(number, lone.dtype()))  // a fraction makes floats of bare integers
      lone = unified({lone, bare_fill(graph, {}, number)}, op_of(kind).name)[0];
  }
  const Value& first = a.value ? pair[0] : pair[1];
  TensorType type = first ? first.type() : TensorType{};
  if (b.value) type.shape = broadcast_shapes(type.shape, b.value.shape(), check);
  if (least.rank() > 0) type.shape = broadcast_shapes(least, type.shape, check);

  const bool numbers_are_bare = !(a.value && b.value) && (!first || is_bare(first));
  const auto expand = [&](const Value& value, Scalar number) {
    if (value) return broadcast_to(value, type.shape);
    check(fits(number, type.dtype), "{} cannot hold {}", type.dtype, number);
    return numbers_are_bare ? bare_fill(graph, type, number) : graph.full(type.shape, number, type.dtype);
  };
  pair[0] = expand(pair[0], a.scalar);
  pair[1] = expand(pair[1], b.scalar);
  return pair;
}

Value emit_binary(OpKind kind, const Operand& a, const Operand& b) {
  const Value& tensor = a.value ? a.value : b.value;
  const Check check(op_of(kind).name, tensor);
  return emit(kind, aligned(kind, a, b, tensor.graph(), {}, check));
}

}  // namespace

Ops binary_ops() {
  using enum Accepts;
  return {
      binary<Numbers, plain::kAdd>(OpKind::Add, "add", binary_jvp<unchanged, unchanged>,
                                   [](const Application&, const Value& cotangent, size_t) { return cotangent; }),
      binary<Numbers, plain::kSub>(OpKind::Sub, "sub", binary_jvp<unchanged, negated>,
                                   [](const Application&, const Value& cotangent, size_t operand) {
                                     return operand == 0 ? cotangent : -cotangent;
                                   }),
      binary<Numbers, plain::kMul>(
          OpKind::Mul, "mul", bilinear_jvp,
          [](const Application& op, const Value& cotangent, size_t operand) { return cotangent * op[1 - operand]; }),
      binary<Numbers, kDiv>(OpKind::Div, "div", binary_jvp<by_numerator, by_denominator>,
                            [](const Application& op, const Value& cotangent, size_t) { return cotangent / op[1]; }),
      binary<Numbers, kRem>(OpKind::Rem, "rem", binary_jvp<unchanged, by_modulus>),
      binary<Numbers, kPow>(OpKind::Pow, "pow", binary_jvp<by_base, by_exponent>),
      binary<Anything, plain::kMax>(OpKind::Max, "max", binary_jvp<unless_below, unless_above>),
      binary<Anything, plain::kMin>(OpKind::Min, "min", binary_jvp<unless_above, unless_below>),
      binary<Bits, kAnd>(OpKind::And, "and"),
      binary<Bits, kOr>(OpKind::Or, "or"),
      binary<Bits, kXor>(OpKind::Xor, "xor"),
      binary<Integers, kShiftLeft>(OpKind::ShiftLeft, "shift_left"),
      binary<Integers, kShiftRight>(OpKind::ShiftRight, "shift_right"),
      binary<Anything, kEqual, true>(OpKind::Equal, "equal"),
      binary<Anything, kLess, true>(OpKind::Less, "less"),
      binary<Anything, kLessEqual, true>(OpKind::LessEqual, "less_equal"),
      {.kind = OpKind::Select,
       .name = "select",
       .op_class = OpClass::Elementwise,
       .infer = infer_select,
       .evaluate = evaluate_select,
       .jvp = linear_jvp,
       .transpose = transpose_select,
       .batch = batch_leading},
  };
}

Value operator+(const Operand& a, const Operand& b) { return emit_binary(OpKind::Add, a, b); }
Value operator-(const Operand& a, const Operand& b) { return emit_binary(OpKind::Sub, a, b); }
Value operator*(const Operand& a, const Operand& b) { return emit_binary(OpKind::Mul, a, b); }
Value operator/(const Operand& a, const Operand& b) { return emit_binary(OpKind::Div, a, b); }
Value fmod(const Operand& a, const Operand& b) { return emit_binary(OpKind::Rem, a, b); }
Value pow(const Operand& a, const Operand& b) { return emit_binary(OpKind::Pow, a, b); }
Value maximum(const Operand& a, const Operand& b) { return emit_binary(OpKind::Max, a, b); }
Value minimum(const Operand& a, const Operand& b) { return emit_binary(OpKind::Min, a, b); }
Value operator&(const Operand& a, const Operand& b) { return emit_binary(OpKind::And, a, b); }
Value operator|(const Operand& a, const Operand& b) { return emit_binary(OpKind::Or, a, b); }
Value operator^(const Operand& a, const Operand& b) { return emit_binary(OpKind::Xor, a, b); }
Value operator<<(const Value& a, const Operand& b) { return emit_binary(OpKind::ShiftLeft, a, b); }
Value operator>>(const Value& a, const Operand& b) { return emit_binary(OpKind::ShiftRight, a, b); }
Value equal(const Operand& a, const Operand& b) { return emit_binary(OpKind::Equal, a, b); }
Value not_equal(const Operand& a, const Operand& b) { return ~equal(a, b); }
Value operator<(const Operand& a, const Operand& b) { return emit_binary(OpKind::Less, a, b); }
Value operator<=(const Operand& a, const Operand& b) { return emit_binary(OpKind::LessEqual, a, b); }
Value operator>(const Operand& a, const Operand& b) { return b < a; }
Value operator>=(const Operand& a, const Operand& b) { return b <= a; }

Value remainder(const Operand& a, const Operand& b) {
  const Value rest = fmod(a, b);
  const Value divisor = rest.graph().value(rest.node().operands[1]);
  return where(not_equal(rest, 0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest);
}

Value where(const Value& condition, const Operand& if_true, const Operand& if_false) {
  const Check check("where", condition);
  check(condition.dtype() == DType::Bool, "the condition must be bool, but is {}", condition.type());
  const Values choices = aligned(OpKind::Select, if_true, if_false, condition.graph(), condition.shape(), check);
  return emit(OpKind::Select, {broadcast_to(condition, choices[0].shape()), choices[0], choices[1]});
}

}  // namespace cotan

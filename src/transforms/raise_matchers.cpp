// Reads arithmetic as affine maps, products and polynomials.
#include "transforms/raise_matchers.h"

#include <cmath>

namespace cotan {
namespace {

constexpr int kDeepest = 8;  // no pattern is deeper, and a bound keeps the pass linear on long chains of arithmetic

void collect(const Value& value, DType dtype, double exponent, int depth, const Uses& uses, Product& product) {
  const Value base = bare(value, dtype);
  const auto descend = [&](size_t index, double power) {
    collect(operand(base, index), dtype, exponent * power, depth + 1, uses, product);
  };
  if (const std::optional<double> constant = number(base)) {
    product.coefficient *= std::pow(*constant, exponent);
    return;
  }
  // Other powers do not distribute: neither sqrt(x * x) nor the square of sqrt(x) is x.
  const bool may_open = depth == 0 || (depth < kDeepest && uses.of(base) == 1 && std::abs(exponent) == 1);
  if (may_open && (is(base, OpKind::Mul) || is(base, OpKind::Div))) {
    descend(0, 1);
    descend(1, is(base, OpKind::Mul) ? 1 : -1);
  } else if (may_open && is(base, OpKind::Neg)) {
    product.coefficient = -product.coefficient;
    descend(0, 1);
  } else if (may_open && (is(base, OpKind::Sqrt) || is(base, OpKind::Rsqrt))) {
    descend(0, is(base, OpKind::Sqrt) ? 0.5 : -0.5);
  } else if (may_open && is(base, OpKind::Pow) && number(operand(base, 1))) {
    descend(0, *number(operand(base, 1)));
  } else {
    product.factors.push_back({base, exponent});
  }
}

std::optional<Cubic> multiply(const Cubic& a, const Cubic& b) {
  Cubic result{};
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      if (a[i] * b[j] == 0) continue;
      if (i + j >= result.size()) return std::nullopt;
      result[i + j] += a[i] * b[j];
    }
  }
  return result;
}

std::optional<Cubic> expand(const Value& value, const Value& x, int depth) {
  if (is_same(value, x)) return Cubic{0, 1};
  if (const std::optional<double> constant = number(value)) return Cubic{*constant};
  if (depth == kDeepest || value.node().operands.size() != 2) return std::nullopt;
  std::optional<Cubic> a = expand(operand(value, 0), x, depth + 1);
  const std::optional<Cubic> b = a ? expand(operand(value, 1), x, depth + 1) : a;
  if (!b) return std::nullopt;
  const std::optional<double> constant = number(operand(value, 1));
  if (is(value, OpKind::Mul)) return multiply(*a, *b);
  if (is(value, OpKind::Div) && constant) return multiply(*a, {1 / *constant});
  if (is(value, OpKind::Pow) && (constant == 2 || constant == 3)) {
    const std::optional<Cubic> square = multiply(*a, *a);
    return square && constant == 3 ? multiply(*square, *a) : square;
  }
  if (!is(value, OpKind::Add) && !is(value, OpKind::Sub)) return std::nullopt;
  for (size_t i = 0; i < a->size(); ++i) (*a)[i] += is(value, OpKind::Add) ? (*b)[i] : -(*b)[i];
  return a;
}

}  // namespace

void Uses::set(const Value& value, int count) {
  if (counts_.size() <= value.id().node) counts_.resize(value.id().node + 1, 1);
  counts_[value.id().node] = count;
}

int Uses::of(const Value& value) const { return value.id().node < counts_.size() ? counts_[value.id().node] : 1; }

bool is(const Value& value, OpKind kind) { return value && value.id().result == 0 && value.node().kind == kind; }
bool is_same(const Value& a, const Value& b) { return a && b && a.id() == b.id(); }
Value operand(const Value& value, size_t index) { return value.graph().value(value.node().operands[index]); }
Value skip(OpKind kind, const Value& value) { return is(value, kind) ? operand(value) : value; }

Value bare(const Value& value, DType dtype) {
  const auto is_allowed = [&](const Value& side) {
    return side.dtype() == dtype || side.dtype() == accumulator_type(dtype);
  };
  Value inner = value;
  while (is(inner, OpKind::Broadcast) || (is(inner, OpKind::Cast) && is_allowed(inner) && is_allowed(operand(inner)))) {
    inner = operand(inner);
  }
  return inner;
}

std::optional<double> number(const Value& value) {
  const std::optional<Scalar> fill = fill_value(value);
  return fill ? std::optional(fill->as<double>()) : std::nullopt;
}

bool is_close(double value, double exact, DType dtype) {
  // A few roundings each.
  const double tolerance = dtype == DType::F64 ? 1e-15 : dtype == DType::F32 ? 3e-7 : dtype == DType::F16 ? 1e-3 : 8e-3;
  return std::abs(value - exact) <= tolerance * std::abs(exact);
}

Affine as_affine(const Value& value) {
  Affine affine{bare(value)};
  for (int depth = 0; depth < kDeepest && affine.core.node().operands.size() == 2; ++depth) {
    const Value& core = affine.core;
    const std::optional<double> left = number(operand(core, 0)), right = number(operand(core, 1));
    if (!left && !right) break;
    const double constant = right ? *right : *left;
    if (is(core, OpKind::Mul) || (is(core, OpKind::Div) && right)) {
      affine.scale *= is(core, OpKind::Mul) ? constant : 1 / constant;
    } else if (is(core, OpKind::Add) || is(core, OpKind::Sub)) {
      affine.offset += affine.scale * (is(core, OpKind::Sub) && right ? -constant : constant);
      if (is(core, OpKind::Sub) && !right) affine.scale = -affine.scale;
    } else {
      break;
    }
    affine.core = bare(operand(core, right ? 0 : 1), value.dtype());
  }
  return affine;
}

Product as_product(const Value& value, const Uses& uses) {
  Product product;
  collect(value, value.dtype(), 1, 0, uses, product);
  return product;
}

std::optional<Cubic> as_cubic(const Value& value, const Value& x) { return expand(value, x, 0); }

}  // namespace cotan

// The inverse and hyperbolic functions, atan2, lgamma and logsumexp, built from the primitives.
//
// One formula serves every float type, since the F64 policy widens a graph after it is built. A formula that has
// branches is not differentiated: either its slope is stated, or each branch is given only arguments that suit it.
#include <cmath>
#include <numbers>

#include "cotan/numerics.h"
#include "cotan/transforms.h"
#include "ir/bare.h"
#include "ops/building.h"

namespace cotan {
namespace {

using std::numbers::pi;
using In = const Value&;
using Function = Value (*)(In x);

constexpr ReduceOptions kKeep{.keep_dims = true};

/// Unlike `cast`, it leaves a bare value bare.
Value narrowed(In y, DType dtype) { return y.dtype() == dtype ? y : cast(y, dtype); }

/// For a function of several ops, whose roundings would add up in 16 bits.
Value in_wide_floats(std::string_view name, In x, Function function) {
  Check(name, x).is_float(x.type());
  return narrowed(function(widen(x)), x.dtype());
}

/// `y`, with the derivative `slope(x)`.
Value with_slope(In y, In x, Function slope) {
  if (is_bare(y)) return y;
  return custom_gradient(y, {x}, [&](const Values& at, In /*y*/, In dy) { return Values{dy * slope(at[0])}; });
}

/// An odd function of `x`, from its value at |x|. A zero keeps its sign.
Value odd(In x, In at_size) { return where(equal(x, 0), x, sign(x) * at_size); }

/// The first form keeps the derivative accurate near 0, and the second the value near 1.
Value one_minus_square(In x) { return where(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x)); }

// Beyond this, e^-x is lost beside e^x. That overflows before its half does, so it is then taken as a square.
constexpr double kOneSided = 20;

Value sinh_value(In x) {
  const Value size = abs(x), is_far = size > kOneSided;
  const Value grown = expm1(where(is_far, size * 0.5, size)), power = grown + 1;
  return odd(x, where(is_far, power * 0.5 * power, (grown + grown / power) * 0.5));
}

Value cosh_value(In x) {
  const Value size = abs(x), is_far = size > kOneSided, power = exp(where(is_far, size * 0.5, size));
  return where(is_far, power * 0.5 * power, (power + 1 / power) * 0.5);
}

/// For two functions that are each other's derivatives.
Value hyperbolic(In x, Function value, Function slope) {
  if (is_bare(x)) return value(x);
  return custom_gradient(value(x), {x}, [&](const Values& at, In y, In dy) {
    const auto curvature = [](const Values& known, In /*slope*/, In d) { return Values{d * known[1], {}}; };
    return Values{dy * custom_gradient(slope(at[0]), {at[0], y}, curvature)};
  });
}

/// log(x + sqrt(x^2 +- 1)), from that argument less one. Where x^2 could overflow, it is log(2x).
Value inverse_hyperbolic(In x, In less_one) {
  constexpr double kHuge = 1e18;  // f32 holds its square, and f64 loses a one beside it
  const Value is_huge = x > kHuge, logarithm = log1p(where(is_huge, x, less_one));
  return where(is_huge, logarithm + std::numbers::ln2, logarithm);
}

Value asinh_slope(In x) {
  constexpr double kLarge = 1e9;  // its square swallows a one even in f64
  const Value is_large = abs(x) > kLarge, near = where(is_large, 0, x);
  return where(is_large, 1 / abs(where(is_large, x, 1)), rsqrt(1 + near * near));
}

Value is_infinite(In x) { return equal(abs(x), HUGE_VAL); }
Value has_sign_bit(In x) { return (x < 0) | (1 / x < 0); }

Value atan2_value(In y, In x) {
  const Value ratio = where(is_infinite(y) & is_infinite(x), sign(y), y / abs(x));
  const Value angle = atan(where(equal(y, 0) & equal(x, 0), y, ratio));
  return where(has_sign_bit(x), where(has_sign_bit(y), -pi - angle, pi - angle), angle);
}

/// (x, -y) / (x^2 + y^2), in units of the larger, so that no square overflows.
Values atan2_gradients(const Values& point, In /*angle*/, In d) {
  const Value larger = stop_gradient(maximum(abs(point[0]), abs(point[1])));
  const Value is_flat = equal(larger, 0) | is_infinite(larger), unit = where(is_flat, 1, larger);
  const Value y = where(is_flat, 0, point[0]) / unit, x = where(is_flat, 0, point[1]) / unit;
  const Value square = where(is_flat, 1, x * x + y * y);
  return {d * (x / square / unit), d * (-y / square / unit)};
}

/// The highest power comes first.
Value polynomial(In x, std::span<const double> coefficients) {
  Value total = x * coefficients[0] + coefficients[1];
  for (const double coefficient : coefficients.subspan(2)) total = total * x + coefficient;
  return total;
}

// lgamma(2 + f) / f for f from -3/4 to 1/4, by mpmath's `chebyfit`. It is far closer than f64 needs, so that its
// derivatives are right too.
constexpr double kNearTwo[] = {
    -1.5346120635494403e-07, -5.63657302726361e-07, -1.036271932722139e-06, -9.374437229627988e-07,
    -6.072066539189896e-07,  1.499612663276077e-07, -3.696188075909962e-07, 9.986801210621274e-07,
    -2.036138233218446e-06,  4.370777189405944e-06, -9.440617969457002e-06, 2.050732408841882e-05,
    -4.492615593309614e-05,  9.945751590024861e-05, -0.0002231547611708475, 0.0005096695244919821,
    -0.0011927539116559445,  0.0028905103307469227, -0.007385551028674398,  0.020580808427784505,
    -0.06735230105319809,    0.3224670334241132,    0.42278433509846713};
constexpr double kBelowWhole = 0.75;

// Stirling's series in 1 / x^2, B(2k) / (2k (2k - 1)), and where it is long enough.
constexpr double kStirling[] = {-174611.0 / 125400, 43867.0 / 244188, -3617.0 / 122400, 1.0 / 156,  -691.0 / 360360,
                                1.0 / 1188,         -1.0 / 1680,      1.0 / 1260,       -1.0 / 360, 1.0 / 12};
constexpr int kStirlingFrom = 8;
constexpr double kStirlingOffset = 0.41893853320467274178;  // (log(2 pi) - 1) / 2

/// For x from -3/4 on. Below `kStirlingFrom`, x = n + f is moved to 2 + f by gamma(x + 1) = x gamma(x). Both terms then
/// vanish at the roots, so nothing cancels there.
Value direct_lgamma(In x) {
  const Value is_large = x >= kStirlingFrom;
  const Value small = where(is_large, 2, x), large = where(is_large, x, kStirlingFrom);
  const Value n = floor(small + kBelowWhole), f = small - n;
  Value factors = where(n < 1, abs(small * (small + 1)), where(n < 2, small, 1));
  for (int k = 2; k < kStirlingFrom; ++k) factors = factors * where(n > k, f + k, 1);

  const Value logarithm = log(where(is_large, large, factors)), inverse = 1 / large;
  const Value moved = f * polynomial(f, kNearTwo) + where(n < 2, -logarithm, logarithm);
  const Value series = inverse * polynomial(inverse * inverse, kStirling);
  return where(is_large, (large - 0.5) * (logarithm - 1) + (series + kStirlingOffset), moved);
}

/// gamma(x) gamma(-x) = -pi / (x sin(pi x)).
Value any_lgamma(In x) {
  const Value is_pole = (x <= 0) & equal(x, floor(x)), regular = where(is_pole, 1, x);
  const Value reflects = regular < -kBelowWhole, negative = where(reflects, regular, -0.5);
  const Value direct = direct_lgamma(where(reflects, -regular, regular));
  const Value reflected = log(pi / abs(negative * sin((negative - round(negative)) * pi))) - direct;
  return where(is_pole, HUGE_VAL, where(reflects, reflected, direct));
}

/// The largest term is a one, which is kept out of the sum, so that the others count however small they are.
Value plain_logsumexp(In a, const Ints& axes) {
  const Value largest = stop_gradient(reduce_max(a, axes, kKeep)), is_decided = is_infinite(largest);
  const Value shifted = where(is_decided, 0, a - largest), terms = exp(shifted);
  const Value ones = stop_gradient(where(equal(shifted, 0), terms, 0));
  return where(is_decided, largest, largest + log1p(sum(terms - ones, axes, kKeep) + (sum(ones, axes, kKeep) - 1)));
}

Value weighted_logsumexp(In a, In b, const Ints& axes) {
  constexpr double kFinitePower = 80;  // a term of no weight may be far above the rest, and must not overflow f32
  const Value is_absent = equal(b, 0);
  const Value largest = stop_gradient(reduce_max(where(is_absent, -HUGE_VAL, a), axes, kKeep));
  const Value is_empty = equal(largest, -HUGE_VAL), shift = where(is_finite(largest), largest, 0), shifted = a - shift;
  const Value total = sum(b * exp(where(is_absent & ~(shifted < kFinitePower), kFinitePower, shifted)), axes, kKeep);
  return where(is_empty, largest, shift + log(where(is_empty, 1, total)));
}

}  // namespace

Value asin(const Value& x) {
  return in_wide_floats("asin", x, [](In a) {
    return with_slope(atan(a / sqrt(one_minus_square(a))), a, [](In at) { return rsqrt(one_minus_square(at)); });
  });
}

Value acos(const Value& x) {
  return in_wide_floats("acos", x, [](In a) {
    return with_slope(2 * atan(sqrt((1 - a) / (1 + a))), a, [](In at) { return -rsqrt(one_minus_square(at)); });
  });
}

Value sinh(const Value& x) {
  return in_wide_floats("sinh", x, [](In a) { return hyperbolic(a, sinh_value, cosh_value); });
}

Value cosh(const Value& x) {
  return in_wide_floats("cosh", x, [](In a) { return hyperbolic(a, cosh_value, sinh_value); });
}

Value asinh(const Value& x) {
  return in_wide_floats("asinh", x, [](In a) {
    const Value size = abs(a), square = a * a;
    return with_slope(odd(a, inverse_hyperbolic(size, size + square / (1 + sqrt(1 + square)))), a, asinh_slope);
  });
}

Value acosh(const Value& x) {
  return in_wide_floats("acosh", x, [](In a) {
    const Value y = inverse_hyperbolic(a, a - 1 + sqrt(a - 1) * sqrt(a + 1));
    return with_slope(y, a, [](In at) { return rsqrt(at - 1) * rsqrt(at + 1); });
  });
}

Value atanh(const Value& x) {
  return in_wide_floats("atanh", x, [](In a) {
    return with_slope((log1p(a) - log1p(-a)) * 0.5, a, [](In at) { return 1 / one_minus_square(at); });
  });
}

Value atan2(const Value& y, const Operand& x) {
  const Check check("atan2", y);
  Values point = unified({y, x.value ? x.value : bare_fill(y.graph(), {}, x.scalar)}, "atan2");
  const DType dtype = point[0].dtype();
  check.is_float(point[0].type());
  check(point[1].dtype() == dtype, "types differ: {} and {}; cast one of them", point[0].type(), point[1].type());
  const Shape shape = broadcast_shapes(point[0].shape(), point[1].shape(), check);
  for (Value& coordinate : point) coordinate = broadcast_to(widen(coordinate), shape);
  const Value angle = atan2_value(point[0], point[1]);
  return is_bare(angle) ? angle : cast(custom_gradient(angle, point, atan2_gradients), dtype);
}

Value atan2(Scalar y, const Value& x) { return atan2(bare_fill(x.graph(), {}, y), x); }

Value lgamma(const Value& x) { return in_wide_floats("lgamma", x, any_lgamma); }

Value logsumexp(const Value& a) { return logsumexp(a, all_axes(a.rank())); }

Value logsumexp(const Value& a, const Ints& axes, const LogSumExpOptions& options) {
  const Check check("logsumexp", a);
  const Values given = unified(options.b ? Values{a, options.b} : Values{a}, "logsumexp");
  const Value &exponents = given.front(), &weights = given.back();
  check.is_float(exponents.type());
  check(weights.dtype() == exponents.dtype(), "types differ: {} and {}; cast one of them", exponents.type(),
        weights.type());
  const Value wide = broadcast_to(widen(exponents), broadcast_shapes(exponents.shape(), weights.shape(), check));
  const Ints sorted = check.axes(axes, wide.rank());
  const Value kept = options.b ? weighted_logsumexp(wide, widen(weights), sorted) : plain_logsumexp(wide, sorted);
  return narrowed(options.keep_dims ? kept : squeeze(kept, sorted), exponents.dtype());
}

}  // namespace cotan

// Elementary functions and activations on vectors of floats. Included once per target.
//
// Unless it says otherwise, each is within a few units in the last place for every argument, denormals included, and
// treats infinities and NaN as <cmath> does. The polynomials are minimax fits for relative error.
#if defined(COTAN_VECTOR_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_VECTOR_MATH_INL_H
#undef COTAN_VECTOR_MATH_INL_H
#else
#define COTAN_VECTOR_MATH_INL_H
#endif

#include <cmath>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::math {

// ln 2 in two parts. The first has few enough bits that its product with any exponent is exact.
inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding this rounds a small float to a whole number, which then sits in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23f;

/// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(c0);
  else
    return hn::MulAdd(polynomial(x, rest...), x, splat(c0));
}

/// 2^n for n in [-126, 127], and 0 for -127. Only n's low nine bits count.
HWY_INLINE Floats power_of_two(Ints n) { return hn::BitCast(kFloats, hn::ShiftLeft<23>(n + hn::Set(kInts, 127))); }

/// (e^r - 1 - r) / r^2, for r within ln 2 / 2 of zero.
HWY_INLINE Floats exponential_series(Floats r) {
  return polynomial(r, 0.49999997f, 0.166665435f, 0.0416671969f, 0.00836660713f, 0.00138830964f);
}

/// x less n ln 2.
HWY_INLINE Floats reduced(Floats x, Floats n) {
  return hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
}

/// e^x as 2^n (1 + excess).
struct SplitExponential {
  Ints n;
  Floats excess;
};

HWY_INLINE SplitExponential split_exponential(Floats x) {
  const Floats rounded = hn::MulAdd(x, splat(1.44269504f), splat(kRounder));
  const Floats r = reduced(x, rounded - splat(kRounder));
  return {hn::BitCast(kInts, rounded) - hn::BitCast(kInts, splat(kRounder)),
          hn::MulAdd(exponential_series(r), r * r, r)};
}

/// A whole number n, and 2^(n + kShift) as `power_of_two` gives it. The rounder adds the exponent's bias too.
template <int kShift = 0>
struct NearestPower {
  Floats n, power;

  /// n is the nearest to x times `factor`.
  HWY_INLINE NearestPower(Floats x, float factor) {
    const Floats rounder = splat(kRounder + 127 + kShift), rounded = hn::MulAdd(x, splat(factor), rounder);
    n = rounded - rounder;
    power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, rounded)));
  }
};

/// e^x 2^kShift, which must be a normal float, or below 2^-126.5 but not 2^-127.5 for a result of zero.
template <int kShift>
HWY_INLINE Floats shifted_exp(Floats x) {
  const NearestPower<kShift> nearest(x, 1.44269504f);
  const Floats r = reduced(x, nearest.n);
  return hn::MulAdd(hn::MulAdd(exponential_series(r), r * r, r), nearest.power, nearest.power);
}

HWY_INLINE Floats exp(Floats x) {
  const auto [n, excess] = split_exponential(at_most(at_least(x, splat(-104.5f)), splat(89.f)));
  const Ints half = hn::ShiftRight<1>(n);  // 2^n itself may be no normal float
  const Floats scale = power_of_two(half);
  return hn::MulAdd(excess, scale, scale) * power_of_two(n - half);
}

/// e^-|x|, which needs fewer steps than `exp` to reach the denormals.
HWY_INLINE Floats decay(Floats x) {
  return shifted_exp<64>(at_least(hn::Or(x, splat(-0.f)), splat(-104.5f))) * splat(0x1p-64f);
}

/// A quicker e^x for x up to 88, as in a softmax. Results below about 1e-38 are zero.
HWY_INLINE Floats exp_bounded(Floats x) { return shifted_exp<0>(at_least(x, splat(-88.f))); }

HWY_INLINE Floats expm1(Floats x) {
  const auto [n, excess] = split_exponential(at_most(at_least(x, splat(-20.f)), splat(89.f)));
  const Floats half_scale = power_of_two(n - hn::Set(kInts, 1));  // n may be 128
  const Floats half = hn::MulAdd(excess, half_scale, half_scale - splat(0.5f));
  return hn::IfThenElse(hn::Abs(x) < splat(0x1p-25f), x, half + half);
}

HWY_INLINE Floats log(Floats x) {
  const auto denormal = x < splat(0x1p-126f);
  const Ints bits = hn::BitCast(kInts, hn::IfThenElse(denormal, x * splat(0x1p23f), x));
  // x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const Ints exponent = hn::ShiftRight<23>(bits - hn::BitCast(kInts, splat(0.70710678f)));
  const Floats f = hn::BitCast(kFloats, bits - hn::ShiftLeft<23>(exponent)) - splat(1.f);
  const Floats n = hn::ConvertTo(kFloats, exponent) - hn::IfThenElseZero(denormal, splat(23.f));
  const Floats series = polynomial(f, -0.5f, 0.333333313f, -0.250008225f, 0.200012207f, -0.166233256f, 0.14201887f,
                                   -0.131606475f, 0.127608299f, -0.0763220862f);
  const Floats result = hn::MulAdd(n, splat(kLn2High), hn::MulAdd(series, f * f, n * splat(kLn2Low)) + f);
  const Floats outside = hn::IfThenElse(x == zeros(), splat(-kInfinity), hn::NaN(kFloats));
  return hn::IfThenElse(x > zeros(), hn::IfThenElse(x == splat(kInfinity), x, result), outside);
}

HWY_INLINE Floats log1p(Floats x) {
  const Floats sum = x + splat(1.f), kept = sum - splat(1.f);
  // The ratio makes up for what rounding the sum lost.
  return hn::IfThenElse(hn::Or(kept == zeros(), x == splat(kInfinity)), x, log(sum) * (x / kept));
}

HWY_INLINE Floats tanh(Floats x) {
  const Floats size = at_most(hn::Abs(x), splat(10.f));
  const auto [n, excess] = split_exponential(size + size);
  const Floats scale = power_of_two(n), grown = hn::MulAdd(excess, scale, scale - splat(1.f));
  return hn::CopySignToAbs(grown / (grown + splat(2.f)), x);
}

/// The odds against a sigmoid, e^-x, times kOddsUnit. That lets them grow until the sigmoid is below all denormals.
inline constexpr float kOddsUnit = 0x1p-64f;
HWY_INLINE Floats odds_against(Floats x) {
  return shifted_exp<-64>(hn::Neg(at_most(at_least(x, splat(-110.f)), splat(25.f))));
}

HWY_INLINE Floats sigmoid(Floats x) { return splat(kOddsUnit) / (odds_against(x) + splat(kOddsUnit)); }

/// The derivative of x sigmoid(u), given x u', which must be at most a few hundred.
HWY_INLINE Floats gate_derivative(Floats u, Floats slope) {
  const Floats odds = odds_against(u), share = splat(1.f) / (odds + splat(kOddsUnit));
  return hn::MulAdd(slope, odds * share, splat(1.f)) * (share * splat(kOddsUnit));
}

HWY_INLINE Floats softplus(Floats x) { return at_least(x, zeros()) + log1p(decay(x)); }

/// The standard normal distribution, at a distance from its middle. Rounding x^2 costs about x^2 / 2 units in the last
/// place, and both values are zero beyond 13.25, where they would be denormal.
struct Normal {
  Floats distance;  // no more than 13.27
  Floats tail;      // the probability of what lies beyond
  Floats bell;      // the density, times the root of 2 pi
};

HWY_INLINE Normal normal(Floats x) {
  constexpr float kToExponent = -0.721347520f;  // e^(-x^2 / 2) is 2 to the power of x^2 times this
  const Floats distance = at_most(hn::Abs(x), splat(13.27f)), square = distance * distance;
  const NearestPower<> nearest(square, kToExponent);
  const Floats bell = nearest.power * polynomial(hn::MulSub(square, splat(kToExponent), nearest.n), 1.f, 0.693147004f,
                                                 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
  const Floats t = splat(1.f) / hn::MulAdd(distance, splat(0.3f), splat(1.f));
  const Floats tail = bell * t *
                      polynomial(t, 0.119632006f, 0.120712146f, 0.100175858f, 0.127692088f, -0.0520346835f,
                                 0.204557568f, -0.156158939f, 0.03542386f);
  return {.distance = distance, .tail = tail, .bell = bell};
}

HWY_INLINE Floats erf(Floats x) {
  const Floats size = hn::Abs(x);
  const Floats near = size * polynomial(x * x, 1.12837911f, -0.37612626f, 0.112835854f, -0.026853811f, 0.00518832775f,
                                        -0.000801019254f, 7.85385782e-05f);
  const Floats far = hn::NegMulAdd(normal(size * splat(1.41421356f)).tail, splat(2.f), splat(1.f));
  return hn::CopySignToAbs(hn::IfThenElse(size < splat(1.f), near, far), x);
}

/// x times a gate that is zero long before x is -inf, where the plain product would be NaN.
HWY_INLINE Floats gated(Floats x, Floats gate) { return at_least(x, splat(-1e30f)) * gate; }

HWY_INLINE Floats silu(Floats x) { return gated(x, sigmoid(x)); }
HWY_INLINE Floats silu_derivative(Floats x) {
  return gate_derivative(x, at_most(at_least(x, splat(-110.f)), splat(25.f)));
}

HWY_INLINE Floats gelu(Floats x) {
  const auto [distance, tail, bell] = normal(x);
  return hn::NegMulAdd(distance, tail, at_least(x, zeros()));
}

HWY_INLINE Floats gelu_derivative(Floats x) {
  const auto [distance, tail, bell] = normal(x);
  const Floats on_the_left = hn::NegMulAdd(distance * splat(0.398942280f), bell, tail);
  return hn::IfThenElse(x < zeros(), on_the_left, splat(1.f) - on_the_left);
}

/// GELU's tanh form, through (1 + tanh u) / 2 = sigmoid(2u), which does not cancel for negative x.
HWY_INLINE Floats gelu_tanh(Floats x) { return gated(x, sigmoid(x * polynomial(x * x, 1.59576912f, 0.0713548163f))); }

HWY_INLINE Floats gelu_tanh_derivative(Floats unbounded) {
  const Floats x = at_most(at_least(unbounded, splat(-12.f)), splat(12.f)), square = x * x;  // saturated by then
  return gate_derivative(x * polynomial(square, 1.59576912f, 0.0713548163f),
                         x * polynomial(square, 1.59576912f, 0.214064449f));
}

/// sin(x + quarter_turns pi / 2). Large arguments, which are rare, go to `exact`. Their neighbours do not: a result
/// would then depend on what lay beyond the end of a tensor.
HWY_INLINE Floats shifted_sine(Floats x, int quarter_turns, float (*exact)(float)) {
  constexpr float kLargestAngle = 8192;
  const Floats rounded = hn::MulAdd(x, splat(0.636619772f), splat(kRounder)), n = rounded - splat(kRounder);
  Floats r = x;  // less n pi / 2, in parts whose products with n are exact
  COTAN_UNROLL
  for (const float part : {0x1.92p+0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68c234p-39f})
    r = hn::NegMulAdd(n, splat(part), r);
  const Floats square = r * r;
  const Floats sine = r * polynomial(square, 1.f, -0.166666538f, 0.00833212864f, -0.000195104469f);
  const Floats cosine = polynomial(square, 1.f, -0.5f, 0.0416666195f, -0.00138866727f, 2.4381754e-05f);
  const Ints quadrant = hn::BitCast(kInts, rounded) + hn::Set(kInts, quarter_turns);
  const auto odd = hn::RebindMask(kFloats, hn::TestBit(quadrant, hn::Set(kInts, 1)));
  const Floats sign = hn::BitCast(kFloats, hn::ShiftLeft<31>(hn::ShiftRight<1>(quadrant)));
  const Floats usual = hn::Xor(hn::IfThenElse(odd, cosine, sine), sign);
  if (hn::AllFalse(kFloats, hn::Abs(x) > splat(kLargestAngle))) [[likely]]
    return usual;
  float angles[kLanes], results[kLanes];
  store(x, angles);
  store(usual, results);
  for (int64_t lane = 0; lane < kLanes; ++lane)
    if (std::abs(angles[lane]) > kLargestAngle) results[lane] = exact(angles[lane]);
  return load(results);
}

HWY_INLINE Floats sin(Floats x) { return shifted_sine(x, 0, ::sinf); }
HWY_INLINE Floats cos(Floats x) { return shifted_sine(x, 1, ::cosf); }
HWY_INLINE Floats tan(Floats x) { return sin(x) / cos(x); }

HWY_INLINE Floats atan(Floats x) {
  const Floats size = hn::Abs(x);
  const auto large = size > splat(1.f);
  const Floats r = hn::IfThenElse(large, splat(1.f) / size, size);
  const Floats angle = r * polynomial(r * r, 1.f, -0.333331674f, 0.199941367f, -0.142142057f, 0.106789291f,
                                      -0.07580553f, 0.0435532406f, -0.016580997f, 0.00297454325f);
  return hn::CopySignToAbs(hn::IfThenElse(large, splat(1.57079633f) - angle, angle), x);
}

}  // namespace cotan::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();

#endif

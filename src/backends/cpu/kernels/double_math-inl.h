// Elementary functions on vectors of doubles. Included once per target.
//
// Each is within a few units in the last place for every argument, denormals included, and treats zeros, infinities and
// NaN as <cmath> does. A lane's result never depends on its neighbours. The polynomials are minimax fits.
#if defined(COTAN_DOUBLE_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_DOUBLE_MATH_INL_H
#undef COTAN_DOUBLE_MATH_INL_H
#else
#define COTAN_DOUBLE_MATH_INL_H
#endif

#include <cmath>
#include <numbers>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<double> kDoubles;
using Doubles = hn::Vec<hn::ScalableTag<double>>;
inline constexpr int64_t kDoubleLanes = hn::MaxLanes(kDoubles);

// These two pass a NaN in `x` on, as those for floats do.
#if HWY_ARCH_X86_64
HWY_INLINE Doubles at_least(Doubles x, Doubles low) { return hn::Max(low, x); }
HWY_INLINE Doubles at_most(Doubles x, Doubles high) { return hn::Min(high, x); }
#else
HWY_INLINE Doubles at_least(Doubles x, Doubles low) { return hn::IfThenElse(x < low, low, x); }
HWY_INLINE Doubles at_most(Doubles x, Doubles high) { return hn::IfThenElse(x > high, high, x); }
#endif

namespace f64 {

using Bits = hn::Vec<hn::ScalableTag<uint64_t>>;
using Choice = hn::Mask<hn::ScalableTag<double>>;

// ln 2 in two parts. The first has few enough bits that its product with any exponent is exact.
inline constexpr double kLn2High = 0x1.62e42fefa4p-1, kLn2Low = -0x1.8432a1b0e2634p-43;
// Adding this rounds a small double to a whole number, which then sits in the sum's low bits.
inline constexpr double kRounder = 0x1.8p52;
// Beyond this on either side, e^x is zero or infinite.
inline constexpr double kLargestExponent = 746;

HWY_INLINE Doubles splat(double value) { return hn::Set(kDoubles, value); }
HWY_INLINE Bits bits_of(Doubles x) { return hn::BitCast(hn::ScalableTag<uint64_t>(), x); }
HWY_INLINE Doubles from_bits(Bits bits) { return hn::BitCast(kDoubles, bits); }
HWY_INLINE Doubles sign_bit(Doubles x) { return hn::And(x, splat(-0.0)); }

/// c0 + c2 x + c4 x^2 + ...
template <class... Rest>
HWY_INLINE Doubles every_other_term(Doubles x, double c0, double /*c1*/ = 0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(c0);
  else
    return hn::MulAdd(every_other_term(x, rest...), x, splat(c0));
}

/// c0 + c1 x + c2 x^2 + ... The even and odd terms are summed side by side, since one long chain would leave the core
/// waiting.
template <class... Rest>
HWY_INLINE Doubles polynomial(Doubles x, double c0, Rest... rest) {
  const Doubles square = x * x;
  return hn::MulAdd(every_other_term(square, rest...), x, every_other_term(square, c0, rest...));
}

/// `usual` in the lanes that are `covered`, and the C library's answer in the others.
template <class Exact>
HWY_NOINLINE Doubles mend_lanes(Doubles usual, Choice covered, Doubles a, Doubles b, Exact exact) {
  double results[kDoubleLanes], keeps[kDoubleLanes], firsts[kDoubleLanes], seconds[kDoubleLanes];
  store(usual, results);
  store(hn::IfThenElseZero(covered, splat(1)), keeps);
  store(a, firsts);
  store(b, seconds);
  for (int64_t lane = 0; lane < kDoubleLanes; ++lane)
    if (keeps[lane] == 0) results[lane] = exact(firsts[lane], seconds[lane]);
  return load(results);
}

// The exponential, and what is made of it.

/// The whole number nearest to x / ln 2.
struct Doublings {
  Doubles n;
  Bits shifted;  // n plus twice the exponent's bias, in its low bits

  HWY_INLINE explicit Doublings(Doubles x) {
    const Doubles rounder = splat(kRounder + 2 * 1023), rounded = hn::MulAdd(x, splat(std::numbers::log2e), rounder);
    n = rounded - rounder;
    shifted = bits_of(rounded);
  }

  /// 2^(n + offset), which must be a normal number.
  HWY_INLINE Doubles power(int64_t offset = 0) const {
    return from_bits(hn::ShiftLeft<52>(shifted + hn::Set(hn::ScalableTag<uint64_t>(), offset - 1023)));
  }

  /// x 2^n, in two steps, since 2^n itself may be no normal number.
  HWY_INLINE Doubles scale(Doubles x) const {
    const Bits half = hn::ShiftRight<1>(shifted);
    return x * from_bits(hn::ShiftLeft<52>(half)) * from_bits(hn::ShiftLeft<52>(shifted - half));
  }
};

/// (e^r - 1 - r) / r^2, for r within ln 2 / 2 of zero.
HWY_INLINE Doubles exponential_series(Doubles r) {
  return polynomial(r, 0.5, 0.16666666666666674, 0.04166666666666656, 0.008333333333322849, 0.0013888888888941194,
                    0.00019841269883291986, 2.4801587207595904e-05, 2.755724686697976e-06, 2.7557376607537103e-07,
                    2.5108166188074715e-08, 2.088249083095389e-09);
}

/// e^x / 2^n - 1.
HWY_INLINE Doubles excess(Doubles x, Doubles n) {
  const Doubles r = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  return hn::MulAdd(exponential_series(r), r * r, r);
}

HWY_INLINE Doubles clamped(Doubles x, double low, double high) { return at_most(at_least(x, splat(low)), splat(high)); }

HWY_INLINE Doubles exp(Doubles unbounded) {
  const Doubles x = clamped(unbounded, -kLargestExponent, kLargestExponent);
  const Doublings doublings(x);
  return doublings.scale(excess(x, doublings.n) + splat(1));
}

HWY_INLINE Doubles expm1(Doubles unbounded) {
  const Doubles x = clamped(unbounded, -40, 710);
  const Doublings doublings(x);
  const Doubles half_scale = doublings.power(-1);  // n may be 1024
  const Doubles half = hn::MulAdd(excess(x, doublings.n), half_scale, half_scale - splat(0.5));
  return hn::IfThenElse(hn::Abs(x) < splat(0x1p-54), x, half + half);
}

HWY_INLINE Doubles tanh(Doubles x) {
  const Doubles size = at_most(hn::Abs(x), splat(20)), twice = size + size;
  const Doublings doublings(twice);
  const Doubles scale = doublings.power(), grown = hn::MulAdd(excess(twice, doublings.n), scale, scale - splat(1));
  return hn::CopySignToAbs(grown / (grown + splat(2)), x);
}

HWY_INLINE Doubles sigmoid(Doubles x) {
  const Doubles decay = exp(hn::Or(x, splat(-0.0)));
  return hn::IfThenElse(x < splat(0), decay, splat(1)) / (decay + splat(1));
}

HWY_INLINE Doubles erf(Doubles x) {
  const Doubles size = at_most(hn::Abs(x), splat(6));
  const Doubles series =
      polynomial(size * size, 0.12837916709551256, -0.3761263890318355, 0.11283791670945253, -0.026866170643276194,
                 0.005223977607423445, -0.000854832598970737, 0.00012055295321177536, -1.4924744683156973e-05,
                 1.644751799788101e-06, -1.620917887874462e-07, 1.3722991071654073e-08, -7.801219742128847e-10);
  // It is fitted only as closely as the tail is large.
  const Doubles logarithm_of_tail =
      polynomial(size - splat(1), -1.849605509933249, -2.638967514234569, -0.843107256370116, -0.0415610978123853,
                 0.010033823021971396, -0.001977888332262151, 0.00023726714502497214, 2.6423754413896914e-05,
                 -2.742950310967647e-05, 9.96979985248879e-06, -2.411852544936086e-06, 3.958057891717236e-07,
                 -3.63333288594736e-08, -1.715068870938173e-10, 4.3296915949224256e-10, -3.358808758538321e-11);
  const Doubles near = hn::MulAdd(size, series, size), far = splat(1) - exp(logarithm_of_tail);
  return hn::CopySignToAbs(hn::IfThenElse(size < splat(1), near, far), x);
}

// Logarithms.

/// A positive, normal number as 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
struct Binade {
  Doubles n, f;
  Bits exponent;  // n plus the bias

  HWY_INLINE explicit Binade(Doubles x) {
    const Bits one = bits_of(splat(1));
    exponent = hn::ShiftRight<52>(bits_of(x) + (one - bits_of(splat(std::numbers::sqrt2 / 2))));
    n = from_bits(exponent | bits_of(splat(0x1p52))) - splat(0x1p52 + 1023);
    f = from_bits(bits_of(x) - hn::ShiftLeft<52>(exponent) + one) - splat(1);
  }
};

/// For a denormal too.
HWY_INLINE Binade binade_of(Doubles x) {
  const Choice denormal = x < splat(0x1p-1022);
  Binade binade(hn::IfThenElse(denormal, x * splat(0x1p52), x));
  binade.n -= hn::IfThenElseZero(denormal, splat(52));
  return binade;
}

/// log(2^n (1 + f)). With s = f / (2 + f), log(1 + f) = 2 s + 2 s^3 / 3 + ..., and 2 s = f - s f.
HWY_INLINE Doubles logarithm(Doubles n, Doubles f) {
  const Doubles s = f / (f + splat(2)), square = s * s;
  const Doubles series = polynomial(square, 0.6666666666666734, 0.3999999999941437, 0.285714287424642,
                                    0.22222198564711765, 0.18183564795300974, 0.15314037845958312, 0.1479608364543842);
  return hn::MulAdd(n, splat(kLn2High), hn::MulAdd(s, hn::MulSub(square, series, f), n * splat(kLn2Low)) + f);
}

/// `usual` where x is positive and finite, and otherwise the logarithm of x.
HWY_INLINE Doubles with_limits_of_logarithm(Doubles x, Doubles usual) {
  const Doubles outside = hn::IfThenElse(x == splat(0), splat(-HUGE_VAL), hn::NaN(kDoubles));
  return hn::IfThenElse(x > splat(0), hn::IfThenElse(x == splat(HUGE_VAL), x, usual), outside);
}

HWY_INLINE Doubles log(Doubles x) {
  const Binade binade = binade_of(x);
  return with_limits_of_logarithm(x, logarithm(binade.n, binade.f));
}

HWY_INLINE Doubles log1p(Doubles x) {
  const Doubles sum = x + splat(1);
  const Binade binade(sum);
  // f comes from x again, since the sum was rounded. 4 / 2^n is a normal number even where 1 / 2^n is none.
  const Doubles scale = from_bits(hn::ShiftLeft<52>(hn::Set(hn::ScalableTag<uint64_t>(), 2048) - binade.exponent));
  const Doubles f = hn::MulAdd(x, scale, scale - splat(4)) * splat(0.25);
  return hn::IfThenElse(sum == splat(1), x, with_limits_of_logarithm(sum, logarithm(binade.n, f)));
}

// Angles.

#if HWY_NATIVE_FMA
// pi / 2 in parts. Multiples of the first are taken off exactly, and what is left is then small.
inline constexpr double kQuarterTurn[] = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110};
inline constexpr double kLargestAngle = 0x1p36;
#else
// Products are rounded here, so all parts but the last have 30 bits, and leave 23 for the multiple.
inline constexpr double kQuarterTurn[] = {0x1.921fb548p+0, -0x1.de973dc8p-31, -0x1.9d9cceb8p-62,
                                          -0x1.1fc8f8cbb5bf7p-93};
inline constexpr double kLargestAngle = 0x1p23;
#endif

/// The size of an angle as some quarter turns, and a rest within pi / 4 of zero.
struct Angle {
  Bits quarter_turns;  // in the low bits
  Doubles sine, cosine;

  HWY_INLINE explicit Angle(Doubles x) {
    Doubles r = hn::Abs(x);
    const Doubles rounded = hn::MulAdd(r, splat(2 / std::numbers::pi), splat(kRounder)), n = rounded - splat(kRounder);
    COTAN_UNROLL
    for (const double part : kQuarterTurn) r = hn::NegMulAdd(n, splat(part), r);
    const Doubles square = r * r;
    const Doubles odd = polynomial(square, -0.16666666666666632, 0.008333333333322413, -0.00019841269829807114,
                                   2.7557313691644497e-06, -2.5050758067866185e-08, 1.5896792659008485e-10);
    const Doubles even = polynomial(square, 0.041666666666666595, -0.0013888888888873038, 2.4801587288839886e-05,
                                    -2.7557314175753305e-07, 2.0875700344846106e-09, -1.1358510055570206e-11);
    quarter_turns = bits_of(rounded);
    sine = hn::MulAdd(odd, r * square, r);
    cosine = hn::MulAdd(hn::MulSub(even, square, splat(0.5)), square, splat(1));
  }

  /// The sine of the whole angle and some more quarter turns.
  HWY_INLINE Doubles sine_after(uint64_t more) const {
    const hn::ScalableTag<uint64_t> tag;
    const Bits turns = quarter_turns + hn::Set(tag, more);
    const Choice is_odd = hn::RebindMask(kDoubles, hn::TestBit(turns, hn::Set(tag, 1)));
    return hn::Xor(hn::IfThenElse(is_odd, cosine, sine), sign_bit(from_bits(hn::ShiftLeft<62>(turns))));
  }
};

/// Huge angles are rare, and take over a thousand bits of pi.
template <double exact(double)>
HWY_INLINE Doubles with_huge_angles(Doubles x, Doubles usual) {
  const Choice is_huge = hn::Abs(x) > splat(kLargestAngle);
  if (hn::AllFalse(kDoubles, is_huge)) [[likely]]
    return usual;
  return mend_lanes(usual, hn::Not(is_huge), x, x, [](double angle, double) { return exact(angle); });
}

HWY_INLINE Doubles sin(Doubles x) { return with_huge_angles<::sin>(x, hn::Xor(Angle(x).sine_after(0), sign_bit(x))); }
HWY_INLINE Doubles cos(Doubles x) { return with_huge_angles<::cos>(x, Angle(x).sine_after(1)); }

HWY_INLINE Doubles tan(Doubles x) {
  const Angle angle(x);
  return with_huge_angles<::tan>(x, hn::Xor(angle.sine_after(0) / angle.sine_after(1), sign_bit(x)));
}

/// The angle is taken from the nearest of 0, pi / 4 and pi / 2.
HWY_INLINE Doubles atan(Doubles x) {
  const Doubles size = hn::Abs(x), one = splat(1);
  const Choice is_flat = size<splat(std::numbers::sqrt2 - 1), is_steep = size> splat(std::numbers::sqrt2 + 1);
  const auto pick = [&](Doubles flat, Doubles between, Doubles steep) COTAN_INLINE {
    return hn::IfThenElse(is_flat, flat, hn::IfThenElse(is_steep, steep, between));
  };
  const Doubles r = pick(size, size - one, splat(-1)) / pick(one, size + one, size), square = r * r;
  const Doubles series =
      polynomial(square, -0.333333333333332, 0.19999999999954032, -0.14285714280242853, 0.11111110785830464,
                 -0.09090897827002109, 0.0769206145981496, -0.06663118278005914, 0.05847993021739682,
                 -0.050397716318352215, 0.038076392819937833, -0.017920117439073402);
  const Doubles turns = pick(splat(0), splat(0.5), one);
  const Doubles rest = hn::MulAdd(series, r * square, turns * splat(0x1.1a62633145c07p-54)) + r;
  return hn::CopySignToAbs(hn::MulAdd(turns, splat(std::numbers::pi / 2), rest), x);
}

// Powers and remainders. Both rest on exact products, so without a fused multiply-add they are the C library's.

inline double exact_pow(double base, double exponent) { return std::pow(base, exponent); }
inline double exact_fmod(double a, double b) { return std::fmod(a, b); }

#if HWY_NATIVE_FMA

/// A number with twice the digits.
struct Precise {
  Doubles high, low;
};

/// `large` is zero, or has no lower exponent than `small`.
HWY_INLINE Precise precise_sum(Doubles large, Doubles small) {
  const Doubles sum = large + small;
  return {sum, (large - sum) + small};
}

HWY_INLINE Precise precise_product(Precise a, Precise b) {
  const Doubles high = a.high * b.high;
  return {high, hn::MulAdd(a.low, b.high, hn::MulAdd(a.high, b.low, hn::MulSub(a.high, b.high, high)))};
}

/// The logarithm of a positive, finite number to about 63 bits, of which an exponent may cost ten.
HWY_INLINE Precise precise_log(Doubles x) {
  const Binade binade = binade_of(x);
  const Precise divisor = precise_sum(splat(2), binade.f);
  const Doubles inverse = splat(1) / divisor.high, rough = binade.f * inverse;
  const Precise s{rough, hn::NegMulAdd(rough, divisor.low, hn::NegMulAdd(rough, divisor.high, binade.f)) * inverse};
  const Precise square = precise_product(s, s);
  const Doubles series = polynomial(square.high, 0.40000000000002256, 0.2857142857009954, 0.2222222251992317,
                                    0.1818178436751938, 0.15386757298160342, 0.13256818779032908, 0.1319631727465214);
  Precise factor = precise_sum(splat(0x1.5555555555555p-1), series * square.high);  // 2/3 + 2 s^2 / 5 + ...
  factor.low += hn::MulAdd(series, square.low, splat(0x1.5555555555555p-55));
  const Precise rest = precise_product(precise_product(square, s), factor);
  const Precise first = precise_sum(binade.n * splat(kLn2High), s.high + s.high);
  const Precise second = precise_sum(first.high, rest.high);
  const Doubles lows = hn::MulAdd(binade.n, splat(kLn2Low), hn::MulAdd(s.low, splat(2), rest.low));
  return precise_sum(second.high, lows + (first.low + second.low));
}

/// Its errors before the last rounding are well under half a unit, so a power that a double holds comes out exactly.
HWY_INLINE Doubles precise_exp(Precise unbounded) {
  const Doubles x = clamped(unbounded.high, -kLargestExponent, kLargestExponent);
  const Doublings doublings(x);
  const Doubles low = hn::IfThenElseZero(hn::Abs(x) < splat(kLargestExponent), unbounded.low);
  const Precise r =
      precise_sum(hn::NegMulAdd(doublings.n, splat(kLn2High), x), hn::NegMulAdd(doublings.n, splat(kLn2Low), low));
  const Precise linear = precise_sum(splat(1), r.high);
  const Doubles lows = hn::MulAdd(r.low, linear.high, linear.low);
  return doublings.scale(linear.high + hn::MulAdd(exponential_series(r.high), r.high * r.high, lows));
}

HWY_INLINE Doubles pow(Doubles base, Doubles exponent) {
  const Doubles size = hn::Abs(base), half = exponent * splat(0.5), one = splat(1);
  Precise logarithm = precise_log(size);
  logarithm.high = with_limits_of_logarithm(size, logarithm.high);
  const Doubles power = hn::IfThenElse(hn::Or(size == one, exponent == splat(0)), one,
                                       precise_exp(precise_product(logarithm, {exponent, splat(0)})));
  const Choice is_whole = hn::Floor(exponent) == exponent, is_odd = hn::AndNot(hn::Floor(half) == half, is_whole);
  const Choice is_complex = hn::AndNot(is_whole, hn::And(base<splat(0), base> splat(-HUGE_VAL)));
  return hn::IfThenElse(is_complex, hn::NaN(kDoubles), hn::Or(power, hn::IfThenElseZero(is_odd, sign_bit(base))));
}

/// Exact. A quotient that a double can count to is right or one too large, and either way leaves an exact rest.
HWY_INLINE Doubles fmod(Doubles a, Doubles b) {
  const Doubles size = hn::Abs(a), modulus = hn::Abs(b), quotient = hn::Floor(size / modulus);
  const Doubles rest = hn::NegMulAdd(quotient, modulus, size);
  const Doubles usual = hn::CopySign(rest + hn::IfThenElseZero(rest < splat(0), modulus), a);
  const Choice covered = hn::And(quotient < splat(0x1p52), modulus < splat(HUGE_VAL));
  return hn::AllTrue(kDoubles, covered) ? usual : mend_lanes(usual, covered, a, b, exact_fmod);
}

#else

HWY_INLINE Doubles pow(Doubles base, Doubles exponent) {
  return mend_lanes(base, hn::FirstN(kDoubles, 0), base, exponent, exact_pow);
}
HWY_INLINE Doubles fmod(Doubles a, Doubles b) { return mend_lanes(a, hn::FirstN(kDoubles, 0), a, b, exact_fmod); }

#endif

}  // namespace f64
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

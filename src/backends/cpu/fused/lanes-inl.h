// What each elementwise op does to a vector of lanes, or to one element. Included once per target.
//
// Every lane travels as `Floats`, so that all instructions have one signature. Bit casts cost nothing.
#if defined(COTAN_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_LANES_INL_H
#undef COTAN_LANES_INL_H
#else
#define COTAN_LANES_INL_H
#endif

#include <bit>
#include <cmath>
#include <type_traits>

#include "backends/cpu/kernels/double_math-inl.h"
#include "backends/cpu/kernels/halves-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::lanes {

template <class T>
HWY_INLINE auto as(Floats x) {
  return hn::BitCast(hn::ScalableTag<T>(), x);
}
template <class Vector>
HWY_INLINE Floats bits(Vector x) {
  return hn::BitCast(kFloats, x);
}
template <class T, class Mask>
HWY_INLINE Floats truth(Mask mask) {
  return bits(hn::VecFromMask(hn::ScalableTag<T>(), mask));
}
template <class T>
HWY_INLINE auto all(T value) {
  return hn::Set(hn::ScalableTag<T>(), value);
}
HWY_INLINE Ints ints(int32_t value) { return hn::Set(kInts, value); }

// For any of float, double, int32_t and uint32_t.

template <class T>
HWY_INLINE Floats add(Floats a, Floats b) {
  return bits(as<T>(a) + as<T>(b));
}
template <class T>
HWY_INLINE Floats sub(Floats a, Floats b) {
  return bits(as<T>(a) - as<T>(b));
}
template <class T>
HWY_INLINE Floats mul(Floats a, Floats b) {
  return bits(as<T>(a) * as<T>(b));
}
template <class T>
HWY_INLINE Floats equal(Floats a, Floats b) {
  return truth<T>(as<T>(a) == as<T>(b));
}
template <class T>
HWY_INLINE Floats less(Floats a, Floats b) {
  return truth<T>(as<T>(a) < as<T>(b));
}
template <class T>
HWY_INLINE Floats nonzero(Floats x) {
  return hn::Not(equal<T>(x, zeros()));
}

template <class T>
HWY_INLINE Floats less_equal(Floats a, Floats b) {
  if constexpr (std::is_floating_point_v<T>) return truth<T>(as<T>(a) <= as<T>(b));
  return hn::Not(less<T>(b, a));
}

template <class T>
HWY_INLINE Floats max(Floats a, Floats b) {
  if constexpr (std::is_floating_point_v<T>)
    return bits(hn::IfThenElse(hn::IsNaN(as<T>(b)), as<T>(b), at_least(as<T>(a), as<T>(b))));
  return bits(hn::Max(as<T>(a), as<T>(b)));
}

template <class T>
HWY_INLINE Floats min(Floats a, Floats b) {
  if constexpr (std::is_floating_point_v<T>)
    return bits(hn::IfThenElse(hn::IsNaN(as<T>(b)), as<T>(b), at_most(as<T>(a), as<T>(b))));
  return bits(hn::Min(as<T>(a), as<T>(b)));
}

// For integers and masks.

HWY_INLINE Floats bit_not(Floats x) { return hn::Not(x); }
HWY_INLINE Floats bit_and(Floats a, Floats b) { return hn::And(a, b); }
HWY_INLINE Floats bit_or(Floats a, Floats b) { return hn::Or(a, b); }
HWY_INLINE Floats bit_xor(Floats a, Floats b) { return hn::Xor(a, b); }
HWY_INLINE Floats select(Floats condition, Floats a, Floats b) {
  return hn::IfThenElse(hn::MaskFromVec(condition), a, b);
}

HWY_INLINE auto is_short_shift(Floats by) { return as<uint32_t>(by) < hn::Set(kWords, 32); }
HWY_INLINE Words low_five_bits(Floats by) { return as<uint32_t>(by) & hn::Set(kWords, 31); }
HWY_INLINE Floats shift_left(Floats x, Floats by) {
  return bits(hn::IfThenElseZero(is_short_shift(by), as<uint32_t>(x) << low_five_bits(by)));
}
HWY_INLINE Floats shift_right(Floats x, Floats by) {
  return bits(hn::IfThenElseZero(is_short_shift(by), as<uint32_t>(x) >> low_five_bits(by)));
}

// For float and double.

template <class T>
HWY_INLINE Floats neg(Floats x) {
  return bits(hn::Neg(as<T>(x)));
}
template <class T>
HWY_INLINE Floats abs(Floats x) {
  return bits(hn::Abs(as<T>(x)));
}
template <class T>
HWY_INLINE Floats sign(Floats x) {
  return bits(hn::IfThenElse(hn::Abs(as<T>(x)) > all<T>(0), hn::CopySignToAbs(all<T>(1), as<T>(x)), as<T>(x)));
}
template <class T>
HWY_INLINE Floats sqrt(Floats x) {
  return bits(hn::Sqrt(as<T>(x)));
}
template <class T>
HWY_INLINE Floats rsqrt(Floats x) {
  return bits(all<T>(1) / hn::Sqrt(as<T>(x)));
}
template <class T>
HWY_INLINE Floats floor(Floats x) {
  return bits(hn::Floor(as<T>(x)));
}
template <class T>
HWY_INLINE Floats ceil(Floats x) {
  return bits(hn::Ceil(as<T>(x)));
}
template <class T>
HWY_INLINE Floats round(Floats x) {
  return bits(hn::Round(as<T>(x)));
}
template <class T>
HWY_INLINE Floats div(Floats a, Floats b) {
  return bits(as<T>(a) / as<T>(b));
}
template <class T>
HWY_INLINE Floats product_plus(Floats a, Floats b, Floats c) {
  return bits(hn::MulAdd(as<T>(a), as<T>(b), as<T>(c)));
}
template <class T>
HWY_INLINE Floats product_minus(Floats a, Floats b, Floats c) {
  return bits(hn::MulSub(as<T>(a), as<T>(b), as<T>(c)));
}
template <class T>
HWY_INLINE Floats minus_product(Floats a, Floats b, Floats c) {
  return bits(hn::NegMulAdd(as<T>(a), as<T>(b), as<T>(c)));
}
template <class T>
HWY_INLINE Floats relu(Floats x) {
  return bits(at_least(as<T>(x), all<T>(0)));
}
template <class T>
HWY_INLINE Floats relu_backward(Floats x, Floats dy) {
  return bits(hn::IfThenZeroElse(as<T>(x) <= all<T>(0), as<T>(dy)));
}

// Casts.

HWY_INLINE Floats unchanged(Floats x) { return x; }
template <class T>
HWY_INLINE Floats bool_to_float(Floats x) {
  return hn::And(x, bits(all<T>(1)));
}
HWY_INLINE Floats bool_to_int(Floats x) { return hn::And(x, bits(ints(1))); }
HWY_INLINE Floats int_to_float(Floats x) { return hn::ConvertTo(kFloats, as<int32_t>(x)); }
HWY_INLINE Floats float_to_int(Floats x) { return bits(hn::ConvertTo(kInts, hn::IfThenZeroElse(hn::IsNaN(x), x))); }
HWY_INLINE Floats word_to_float(Floats x) {
  const Floats high = int_to_float(bits(hn::ShiftRight<16>(as<uint32_t>(x))));
  return hn::MulAdd(high, splat(65536), int_to_float(hn::And(x, bits(ints(0xFFFF)))));
}

// The integers of 8 and 16 bits, as lanes of i32.

template <class T>
HWY_INLINE Floats saturate(Floats x) {
  return float_to_int(at_most(at_least(x, splat(std::numeric_limits<T>::min())), splat(std::numeric_limits<T>::max())));
}

template <class T>
HWY_INLINE Floats wrap(Floats x) {
  constexpr int kSpareBits = 32 - 8 * sizeof(T);
  using Lane = std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>;
  return bits(hn::ShiftRight<kSpareBits>(hn::ShiftLeft<kSpareBits>(as<Lane>(x))));
}

// The 16-bit floats, as the low halves of lanes.

HWY_INLINE Floats from_bf16(Floats x) { return bits(hn::ShiftLeft<16>(as<int32_t>(x))); }
HWY_INLINE Floats to_bf16(Floats x) {
  const Words word = as<uint32_t>(x), odd = hn::ShiftRight<16>(word) & hn::Set(kWords, 1);
  const Floats rounded = bits(hn::ShiftRight<16>(word + odd + hn::Set(kWords, 0x7FFF)));
  return hn::IfThenElse(hn::IsNaN(x), bits(ints(0x7FC0)), rounded);
}

HWY_INLINE Floats from_f16(Floats x) { return widen_f16(hn::DemoteTo(kHalves, as<int32_t>(x))); }
HWY_INLINE Floats to_f16(Floats x) { return bits(hn::PromoteTo(kInts, narrow_to_f16(x))); }

HWY_INLINE Floats round_to_f16(Floats x) { return widen_f16(narrow_to_f16(x)); }
HWY_INLINE Floats round_to_bf16(Floats x) { return from_bf16(to_bf16(x)); }

/// Ops on one element, for the 64-bit integers and for the rare ops that vectors lack. Arithmetic wraps.
template <class T>
struct Plain {
  using Unsigned = std::make_unsigned_t<T>;
  static constexpr Unsigned kBits = 8 * sizeof(T);

  static T neg(T x) { return sub(0, x); }
  static T abs(T x) { return x < 0 ? neg(x) : x; }
  static T sign(T x) { return (x > 0) - (x < 0); }
  static T bit_not(T x) { return ~x; }
  static T add(T a, T b) { return static_cast<Unsigned>(a) + static_cast<Unsigned>(b); }
  static T sub(T a, T b) { return static_cast<Unsigned>(a) - static_cast<Unsigned>(b); }
  static T mul(T a, T b) { return static_cast<Unsigned>(a) * static_cast<Unsigned>(b); }
  static bool is_minus_one(T x) { return std::is_signed_v<T> && x == T(-1); }
  static T div(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? neg(a) : a / b; }
  static T rem(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
  static T pow(T base, T exponent) {
    if (T{} > exponent && base != 1 && !is_minus_one(base)) return 0;  // a fraction, truncated
    T result = 1;
    for (Unsigned rest = exponent; rest != 0; rest >>= 1, base = mul(base, base))
      if (rest & 1) result = mul(result, base);
    return result;
  }
  static T max(T a, T b) { return a < b ? b : a; }
  static T min(T a, T b) { return b < a ? b : a; }
  static T bit_and(T a, T b) { return a & b; }
  static T bit_or(T a, T b) { return a | b; }
  static T bit_xor(T a, T b) { return a ^ b; }
  static T shift_left(T x, T by) { return static_cast<Unsigned>(by) < kBits ? static_cast<Unsigned>(x) << by : 0; }
  static T shift_right(T x, T by) { return static_cast<Unsigned>(by) < kBits ? x >> by : (x < 0 ? T(-1) : 0); }
  static int32_t equal(T a, T b) { return -(a == b); }
  static int32_t less(T a, T b) { return -(a < b); }
  static int32_t less_equal(T a, T b) { return -(a <= b); }
  static T select(int32_t condition, T a, T b) { return condition ? a : b; }

  static int32_t to_bool(T x) { return -(x != 0); }
  static T from_bool(int32_t x) { return x & 1; }
};

/// A cast of one element. Floats saturate as they become integers, and NaN becomes zero.
template <class From, class To>
To converted(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    constexpr To kLowest = std::numeric_limits<To>::min(), kHighest = std::numeric_limits<To>::max();
    if (x <= static_cast<From>(kLowest)) return kLowest;
    if (x >= static_cast<From>(kHighest)) return kHighest;
    if (std::isnan(x)) return 0;
  }
  return static_cast<To>(x);
}

/// Of the floats on either side, the odd one. Rounding that to 16 bits gives what rounding the double would.
inline float rounded_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const uint32_t toward_zero = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(x));
  return std::bit_cast<float>(toward_zero | (nearest != x));
}

inline float plain_pow(float a, float b) { return std::pow(a, b); }
inline float plain_rem(float a, float b) { return std::fmod(a, b); }

}  // namespace cotan::cpu::HWY_NAMESPACE::lanes
HWY_AFTER_NAMESPACE();

#endif

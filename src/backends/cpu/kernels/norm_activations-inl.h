// The activations of a channel norm and their derivatives, on several vectors at once. Included once per target.
//
// An activation is one long chain of instructions, and a core holds too few of those to overlap them by itself. So SiLU
// takes all the vectors through each stage before the next. Its arithmetic is that of `math::silu`.
#if defined(COTAN_NORM_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_NORM_ACTIVATIONS_INL_H
#undef COTAN_NORM_ACTIVATIONS_INL_H
#else
#define COTAN_NORM_ACTIVATIONS_INL_H
#endif

#include "backends/cpu/kernels/channel_norm.h"
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

/// Calls `body(index)` for each index below `kCount`, unrolled.
template <int kCount, class Body>
HWY_INLINE void abreast(const Body& body) {
  COTAN_UNROLL
  for (int index = 0; index < kCount; ++index) body(index);
}

/// Beyond these bounds a sigmoid is 0 or 1.
HWY_INLINE Floats saturated(Floats z) { return at_most(at_least(z, splat(-110.F)), splat(25.F)); }

/// `math::odds_against` of each, a stage at a time.
template <int kCount>
HWY_INLINE void find_odds(const Floats (&z)[kCount], Floats (&odds)[kCount]) {
  Floats powers[kCount], rests[kCount];
  abreast<kCount>([&](int row) COTAN_INLINE { rests[row] = hn::Neg(saturated(z[row])); });
  abreast<kCount>([&](int row) COTAN_INLINE {
    const math::NearestPower<-64> nearest(rests[row], 1.44269504F);
    powers[row] = nearest.power, odds[row] = nearest.n;
  });
  abreast<kCount>([&](int row) COTAN_INLINE { rests[row] = math::reduced(rests[row], odds[row]); });
  abreast<kCount>([&](int row) COTAN_INLINE { odds[row] = math::exponential_series(rests[row]); });
  abreast<kCount>([&](int row) COTAN_INLINE {
    odds[row] = hn::MulAdd(hn::MulAdd(odds[row], rests[row] * rests[row], rests[row]), powers[row], powers[row]);
  });
}

template <NormActivation kActivation, int kCount>
HWY_INLINE void activate(Floats (&z)[kCount]) {
  [[maybe_unused]] Floats odds[kCount];
  if constexpr (kActivation == NormActivation::Silu) find_odds(z, odds);
  abreast<kCount>([&](int row) COTAN_INLINE {
    if constexpr (kActivation == NormActivation::Relu) z[row] = at_least(z[row], zeros());
    if constexpr (kActivation == NormActivation::Gelu) z[row] = math::gelu(z[row]);
    if constexpr (kActivation == NormActivation::Silu)
      z[row] = math::gated(z[row], splat(math::kOddsUnit) / (odds[row] + splat(math::kOddsUnit)));
  });
}

/// Turns the activation's inputs into their gradients. `dy(row)` is that of a result.
template <NormActivation kActivation, int kCount, class Gradient>
HWY_INLINE void before_activation(Floats (&z)[kCount], const Gradient& dy) {
  [[maybe_unused]] Floats odds[kCount], shares[kCount];
  if constexpr (kActivation == NormActivation::Silu) {
    find_odds(z, odds);
    abreast<kCount>([&](int row) COTAN_INLINE { shares[row] = splat(1.F) / (odds[row] + splat(math::kOddsUnit)); });
  }
  abreast<kCount>([&](int row) COTAN_INLINE {
    if constexpr (kActivation == NormActivation::None) z[row] = dy(row);
    if constexpr (kActivation == NormActivation::Relu) z[row] = hn::IfThenZeroElse(z[row] <= zeros(), dy(row));
    if constexpr (kActivation == NormActivation::Gelu) z[row] = math::gelu_derivative(z[row]) * dy(row);
    if constexpr (kActivation == NormActivation::Silu) {
      const Floats slope = saturated(z[row]);
      z[row] =
          hn::MulAdd(slope, odds[row] * shares[row], splat(1.F)) * (shares[row] * splat(math::kOddsUnit)) * dy(row);
    }
  });
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// Conversions between vectors of f32 and the 16-bit floats. Included once per target.
//
// Highway's own serve only where they are one instruction: its emulations mishandle infinities, NaN and rounding.
#if defined(COTAN_HALVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_HALVES_INL_H
#undef COTAN_HALVES_INL_H
#else
#define COTAN_HALVES_INL_H
#endif

#include "backends/cpu/kernels/simd-inl.h"
#include "cotan/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalves;
/// The bits of as many 16-bit floats as `Floats` has lanes.
using Halves = hn::Vec<hn::Rebind<uint16_t, hn::ScalableTag<float>>>;

HWY_INLINE Floats widen_bf16(Halves x) { return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kInts, x))); }

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64)

inline constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kF16s;
HWY_INLINE Floats widen_f16(Halves x) { return hn::PromoteTo(kFloats, hn::BitCast(kF16s, x)); }
HWY_INLINE Halves narrow_to_f16(Floats x) { return hn::BitCast(kHalves, hn::DemoteTo(kF16s, x)); }

#else

HWY_INLINE Floats widen_f16(Halves x) {
  const auto ints = [](int32_t value) COTAN_INLINE { return hn::Set(kInts, value); };
  const Ints word = hn::PromoteTo(kInts, x), size = word & ints(0x7FFF);
  const Ints normal = hn::ShiftLeft<13>(size) + hn::IfThenElse(size < ints(0x7C00), ints(112 << 23), ints(224 << 23));
  const Ints subnormal = hn::BitCast(kInts, hn::ConvertTo(kFloats, size) * splat(0x1p-24f));
  return hn::BitCast(kFloats, hn::IfThenElse(size < ints(0x400), subnormal, normal) | hn::ShiftLeft<16>(word ^ size));
}

HWY_INLINE Halves narrow_to_f16(Floats x) {
  const auto ints = [](int32_t value) COTAN_INLINE { return hn::Set(kInts, value); };
  const Ints size = hn::BitCast(kInts, hn::Abs(x)), odd = hn::ShiftRight<13>(size) & ints(1);
  const Ints normal = hn::Min(hn::ShiftRight<13>(size + odd + ints(0xFFF - (112 << 23))), ints(0x7C00));
  // Beside 0.5 the last place is worth 2^-24, the spacing of f16's subnormals, so the addition rounds to it.
  const Ints subnormal = hn::BitCast(kInts, hn::Abs(x) + splat(0.5f)) - hn::BitCast(kInts, splat(0.5f));
  const Ints finite = hn::IfThenElse(size < ints(113 << 23), subnormal, normal);
  const Ints sign = hn::ShiftRight<16>(hn::BitCast(kInts, x)) & ints(0x8000);
  return hn::DemoteTo(kHalves, hn::IfThenElse(size > ints(0x7F800000), ints(0x7E00), finite) | sign);
}

#endif

/// `Type` is F16 or BF16.
template <DType Type>
HWY_INLINE Floats load_halves(const uint16_t* from) {
#if HWY_TARGET == HWY_AVX2
  // One shuffle in place of two instructions, and on a port that multiply-adds do not use. -1 gives a byte of zero.
  if constexpr (Type == DType::BF16) {
    const __m256i moves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                           -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return Floats{
        _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(hn::LoadU(kHalves, from).raw), moves))};
  }
#endif
  const Halves bits = hn::LoadU(kHalves, from);
  return Type == DType::F16 ? widen_f16(bits) : widen_bf16(bits);
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

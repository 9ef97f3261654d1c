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

HWY_INLINE Floats widen_f16(Halves x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64)
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, hn::ScalableTag<float>>(), x));
#else
  const auto ints = [](int32_t value) COTAN_INLINE { return hn::Set(kInts, value); };
  const Ints word = hn::PromoteTo(kInts, x), size = word & ints(0x7FFF);
  const Ints normal = hn::ShiftLeft<13>(size) + hn::IfThenElse(size < ints(0x7C00), ints(112 << 23), ints(224 << 23));
  const Ints subnormal = hn::BitCast(kInts, hn::ConvertTo(kFloats, size) * splat(0x1p-24f));
  return hn::BitCast(kFloats, hn::IfThenElse(size < ints(0x400), subnormal, normal) | hn::ShiftLeft<16>(word ^ size));
#endif
}

/// `Type` is F16 or BF16.
template <DType Type>
HWY_INLINE Floats load_halves(const uint16_t* from) {
  const Halves bits = hn::LoadU(kHalves, from);
  return Type == DType::F16 ? widen_f16(bits) : widen_bf16(bits);
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

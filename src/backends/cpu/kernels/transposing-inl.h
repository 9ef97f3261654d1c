// Transposing in registers. Included once per target.
#if defined(COTAN_TRANSPOSING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_TRANSPOSING_INL_H
#undef COTAN_TRANSPOSING_INL_H
#else
#define COTAN_TRANSPOSING_INL_H
#endif

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

/// Fills each 128-bit block of a vector from its own address.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const float* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, from + hn::MaxLanes(half) / 4 * stride, stride),
                       load_blocks(half, from, stride));
  }
}

/// Calls `take(j, column)` for each column of kLanes rows of four floats.
template <class Take>
HWY_INLINE void for_four_columns(const float* from, int64_t stride, const Take& take) {
  Floats rows[4];
  COTAN_UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = load_blocks(kFloats, from + i * stride, 4 * stride);
  const Floats even_low = hn::InterleaveLower(kFloats, rows[0], rows[2]);
  const Floats odd_low = hn::InterleaveLower(kFloats, rows[1], rows[3]);
  const Floats even_high = hn::InterleaveUpper(kFloats, rows[0], rows[2]);
  const Floats odd_high = hn::InterleaveUpper(kFloats, rows[1], rows[3]);
  take(0, hn::InterleaveLower(kFloats, even_low, odd_low));
  take(1, hn::InterleaveUpper(kFloats, even_low, odd_low));
  take(2, hn::InterleaveLower(kFloats, even_high, odd_high));
  take(3, hn::InterleaveUpper(kFloats, even_high, odd_high));
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

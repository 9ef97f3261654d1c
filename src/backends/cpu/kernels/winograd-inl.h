// What the transforms of Winograd's method share, in one dimension and in two. Included once per target.
#if defined(COTAN_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_WINOGRAD_INL_H
#undef COTAN_WINOGRAD_INL_H
#else
#define COTAN_WINOGRAD_INL_H
#endif

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::winograd {

template <int Size>
struct Line {
  Floats at[Size];
  HWY_INLINE Floats operator[](int index) const { return at[index]; }
};

/// x + factor * y
HWY_INLINE Floats plus(Floats x, float factor, Floats y) { return hn::MulAdd(splat(factor), y, x); }

/// The largest magnitude so far. It compares bits, whose order is that of the magnitudes with NaN last.
struct Largest {
  HWY_INLINE Floats see(Floats values) {
    bits = hn::Max(bits, hn::BitCast(kInts, hn::Abs(values)));
    return values;
  }
  HWY_INLINE float get() const {
    return std::bit_cast<float>(std::min(hn::GetLane(hn::MaxOfLanes(kInts, bits)), std::bit_cast<int32_t>(kInfinity)));
  }

  Ints bits;
};

HWY_INLINE float largest_of(const float* values, int64_t count) {
  Largest largest{};
  for_each_vector(count, [&](int64_t index, auto lanes) COTAN_INLINE { largest.see(load(values + index, lanes)); });
  return largest.get();
}

}  // namespace cotan::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();

#endif

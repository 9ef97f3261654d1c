// The vector type that kernels use, and the few operations on it that Highway lacks. Included once per target.
#if defined(COTAN_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_SIMD_INL_H
#undef COTAN_SIMD_INL_H
#else
#define COTAN_SIMD_INL_H
#endif

#include <cstdint>
#include <limits>

#include "backends/cpu/kernels/dispatch.h"

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr hn::ScalableTag<int32_t> kInts;
inline constexpr hn::ScalableTag<uint32_t> kWords;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats zeros() { return hn::Zero(kFloats); }

/// A whole vector's worth of elements, where a count is expected. It selects the overloads that need no mask.
struct AllLanes {
  constexpr operator int64_t() const { return kLanes; }
};

/// Reads `count` elements, from 0 to kLanes, and no memory beyond them. The other lanes are zero.
template <class T>
HWY_INLINE auto load(const T* from, int64_t count) {
  const hn::ScalableTag<T> tag;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, from);
#else
  static_assert(kLanes == 4);
  const T lanes[] = {count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0,
                     count > 3 ? from[3] : 0};
  return hn::LoadU(tag, lanes);
#endif
}

template <class T>
HWY_INLINE auto load(const T* from, AllLanes = {}) {
  return hn::LoadU(hn::ScalableTag<T>(), from);
}

/// Writes the first `count` lanes, from 0 to kLanes, and touches no other memory.
template <class Vector, class T>
HWY_INLINE void store(Vector value, T* to, int64_t count) {
  const hn::ScalableTag<T> tag;
#if HWY_TARGET == HWY_AVX3
  hn::BlendedStore(value, hn::FirstN(tag, count), tag, to);
#else  // AVX2's masked store takes some twenty cycles on AMD cores
  if (count == kLanes) return hn::StoreU(value, tag, to);
  T lanes[kLanes];
  hn::StoreU(value, tag, lanes);
  for (int64_t piece = kLanes / 2, done = 0; piece > 0; done += count & piece, piece /= 2)
    if (count & piece) __builtin_memcpy(to + done, lanes + done, piece * sizeof(T));
#endif
}

template <class Vector, class T>
HWY_INLINE void store(Vector value, T* to, AllLanes = {}) {
  hn::StoreU(value, hn::ScalableTag<T>(), to);
}

/// Keeps the first `count` lanes and gives the rest the value `filler`.
HWY_INLINE Floats fill_tail(Floats value, int64_t count, float filler) {
  return hn::IfThenElse(hn::FirstN(kFloats, count), value, splat(filler));
}
HWY_INLINE Floats fill_tail(Floats value, AllLanes, float) { return value; }

/// Calls `body(index, lanes)` for each vector of [0, count): with AllLanes, and then once with the size of any tail.
template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, AllLanes{});
  if (index < count) body(index, count - index);
}

// These two pass a NaN in `x` on. x86 returns the second operand when either is NaN, which is just that.
#if HWY_ARCH_X86_64
HWY_INLINE Floats at_least(Floats x, Floats low) { return hn::Max(low, x); }
HWY_INLINE Floats at_most(Floats x, Floats high) { return hn::Min(high, x); }
#else
HWY_INLINE Floats at_least(Floats x, Floats low) { return hn::IfThenElse(x < low, low, x); }
HWY_INLINE Floats at_most(Floats x, Floats high) { return hn::IfThenElse(x > high, high, x); }
#endif

/// sum += a * b, leaving the sum in its register. Left to itself, GCC shuffles and spills a large tile of sums.
HWY_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;  // an array with an element among the operands would stay in memory
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

HWY_INLINE float sum_of_lanes(Floats x) { return hn::GetLane(hn::SumOfLanes(kFloats, x)); }
HWY_INLINE float max_of_lanes(Floats x) { return hn::GetLane(hn::MaxOfLanes(kFloats, x)); }

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

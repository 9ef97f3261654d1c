// Sums of products of neighbouring 8-bit and 16-bit lanes, on which integer kernels are built. Included once per
// target.
//
// `kDot` is `has_dot_product(isa)`. Those instructions have no Highway target of their own, so they are written in
// assembly, and a kernel is compiled both with and without them wherever `kMayHaveDot` holds.
#if defined(COTAN_BYTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_BYTE_DOT_INL_H
#undef COTAN_BYTE_DOT_INL_H
#else
#define COTAN_BYTE_DOT_INL_H
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/simd-inl.h"

// Which instructions this target's vectors take. With neither, the portable forms are used.
#undef COTAN_X86_VECTORS
#undef COTAN_ARM_VECTORS
#define COTAN_X86_VECTORS (HWY_ARCH_X86_64 && HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR)
#define COTAN_ARM_VECTORS (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR)

#if COTAN_ARM_VECTORS && !defined(__ARM_FEATURE_DOTPROD)
// No directive lets both GCC's and Clang's assemblers accept `sdot`, so it is encoded from its registers' numbers.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lcotan_v\\n, \\n\n"
    ".endr");
#endif

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<uint8_t> kBytes;
inline constexpr hn::ScalableTag<int8_t> kSignedBytes;
inline constexpr hn::ScalableTag<int16_t> kShorts;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;
using SignedBytes = hn::Vec<hn::ScalableTag<int8_t>>;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;

inline constexpr bool kMayHaveDot = HWY_TARGET == HWY_AVX3 || COTAN_ARM_VECTORS;

/// The left side of `add_quads`: x86 multiplies unsigned by signed bytes, and Arm signed by signed. Bytes below 128
/// suit both.
using LeftByte = std::conditional_t<COTAN_ARM_VECTORS, int8_t, uint8_t>;
inline constexpr hn::ScalableTag<LeftByte> kLeftBytes;
using LeftBytes = hn::Vec<hn::ScalableTag<LeftByte>>;

/// The four bytes at `from`, in every 32-bit lane.
template <class Tag>
HWY_INLINE auto splat_quad(Tag tag, const void* from) {
  int32_t quad;
  std::memcpy(&quad, from, sizeof quad);
  return hn::BitCast(tag, hn::Set(kInts, quad));
}

/// a[2i] b[2i] + a[2i + 1] b[2i + 1], in 32 bits.
HWY_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
#if HWY_TARGET == HWY_AVX3
  return Ints{_mm512_madd_epi16(a.raw, b.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Ints{_mm256_madd_epi16(a.raw, b.raw)};
#elif COTAN_X86_VECTORS
  return Ints{_mm_madd_epi16(a.raw, b.raw)};
#elif COTAN_ARM_VECTORS
  return Ints(vpaddq_s32(vmull_s16(vget_low_s16(a.raw), vget_low_s16(b.raw)), vmull_high_s16(a.raw, b.raw)));
#else
  Ints sums;
  for (int i = 0; i < kLanes; ++i) sums.raw[i] = a.raw[2 * i] * b.raw[2 * i] + a.raw[2 * i + 1] * b.raw[2 * i + 1];
  return sums;
#endif
}

/// a[2i] b[2i] + a[2i + 1] b[2i + 1], in 16 bits. The caller must know that it fits: x86 saturates, and others wrap.
HWY_INLINE Shorts multiply_pairs(LeftBytes a, SignedBytes b) {
#if HWY_TARGET == HWY_AVX3
  return Shorts{_mm512_maddubs_epi16(a.raw, b.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Shorts{_mm256_maddubs_epi16(a.raw, b.raw)};
#elif COTAN_X86_VECTORS
  return Shorts{_mm_maddubs_epi16(a.raw, b.raw)};
#elif COTAN_ARM_VECTORS
  return Shorts(vpaddq_s16(vmull_s8(vget_low_s8(a.raw), vget_low_s8(b.raw)), vmull_high_s8(a.raw, b.raw)));
#else
  Shorts sums;
  for (int i = 0; i < 2 * kLanes; ++i)
    sums.raw[i] = static_cast<int16_t>(a.raw[2 * i] * b.raw[2 * i] + a.raw[2 * i + 1] * b.raw[2 * i + 1]);
  return sums;
#endif
}

/// a[2i] + a[2i + 1], in 32 bits.
HWY_INLINE Ints sum_pairs(Shorts a) {
#if COTAN_ARM_VECTORS
  return Ints(vpaddlq_s16(a.raw));
#else
  return multiply_pairs(a, hn::Set(kShorts, 1));
#endif
}

/// sum += term, leaving the sum in its register. Left to itself, GCC reorders the additions of a tile and spills it.
HWY_INLINE void accumulate(Ints& sum, Ints term) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;
  asm volatile("vpaddd %1, %0, %0" : "+v"(raw) : "v"(term.raw));
  sum.raw = raw;
#else
  sum = hn::Add(sum, term);
#endif
}

HWY_INLINE void accumulate(Shorts& sum, Shorts term) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;
  asm volatile("vpaddw %1, %0, %0" : "+v"(raw) : "v"(term.raw));
  sum.raw = raw;
#else
  sum = hn::Add(sum, term);
#endif
}

/// sum[i] += a[2i] b[2i] + a[2i + 1] b[2i + 1].
template <bool kDot>
HWY_INLINE void add_pairs(Ints& sum, Shorts a, Shorts b) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kDot) {
    auto raw = sum.raw;
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    sum.raw = raw;
    return;
  }
#endif
  accumulate(sum, multiply_pairs(a, b));
}

/// sum[i] += a[4i] b[4i] + ... + a[4i + 3] b[4i + 3]. With kDot it is exact for any bytes. Without, each pair of
/// products must fit in 16 bits.
template <bool kDot>
HWY_INLINE void add_quads(Ints& sum, LeftBytes a, SignedBytes b) {
  if constexpr (kDot && kMayHaveDot) {
    [[maybe_unused]] auto raw = sum.raw;
#if HWY_TARGET == HWY_AVX3
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    sum.raw = raw;
#elif COTAN_ARM_VECTORS && defined(__ARM_FEATURE_DOTPROD)
    sum.raw = vdotq_s32(raw, a.raw, b.raw);
#elif COTAN_ARM_VECTORS
    asm volatile(".inst 0x4e809400 | (.Lcotan_%2 << 16) | (.Lcotan_%1 << 5) | .Lcotan_%0"  // sdot
                 : "+w"(raw)
                 : "w"(a.raw), "w"(b.raw));
    sum.raw = raw;
#endif
  } else {
    accumulate(sum, sum_pairs(multiply_pairs(a, b)));
  }
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

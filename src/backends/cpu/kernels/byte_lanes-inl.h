// Moves bytes into and out of 32-bit lanes. Included once per target.
#if defined(COTAN_BYTE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_BYTE_LANES_INL_H
#undef COTAN_BYTE_LANES_INL_H
#else
#define COTAN_BYTE_LANES_INL_H
#endif

#include <cstdint>
#include <cstring>

#include "backends/cpu/kernels/byte_dot-inl.h"
#include "backends/cpu/kernels/integer_epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

inline constexpr int64_t kByteLanes = 4 * kLanes;

/// Copies fewer than `Limit` bytes, a power of two, without the call that would have every vector register saved.
template <int64_t Limit>
HWY_INLINE void copy_few(uint8_t* to, const uint8_t* from, int64_t count) {
  if constexpr (Limit > 1) {
    const int64_t piece = count & Limit / 2;
    if (piece) std::memcpy(to, from, Limit / 2);
    copy_few<Limit / 2>(to + piece, from + piece, count);
  }
}

/// Reads `count` bytes, up to a vector of them, and no memory beyond. The other lanes are zero.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const uint8_t* from, int64_t count) {
  constexpr int64_t kCount = hn::MaxLanes(Tag());
  if (count == kCount) [[likely]]
    return hn::LoadU(tag, from);
#if HWY_TARGET == HWY_AVX3
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, from);
#else
  uint8_t bytes[kCount] = {};
  copy_few<kCount>(bytes, from, count);
  return hn::LoadU(tag, bytes);
#endif
}

/// Writes the first `count` bytes, and touches no other memory.
HWY_INLINE void store_bytes(Bytes value, uint8_t* to, int64_t count) {
  if (count == kByteLanes) [[likely]]
    return hn::StoreU(value, kBytes, to);
  if (count == kByteLanes / 2) return hn::StoreU(hn::LowerHalf(value), hn::Half<hn::ScalableTag<uint8_t>>(), to);
#if HWY_TARGET == HWY_AVX3
  hn::BlendedStore(value, hn::FirstN(kBytes, count), kBytes, to);
#else
  uint8_t bytes[kByteLanes];
  hn::StoreU(value, kBytes, bytes);
  copy_few<kByteLanes>(to, bytes, count);
#endif
}

/// One unsigned byte in each of the first `count` lanes, and zero in the others.
HWY_INLINE Ints load_widened(const uint8_t* from, int64_t count) {
  return hn::PromoteTo(kInts, load_bytes(hn::Rebind<uint8_t, hn::ScalableTag<int32_t>>(), from, count));
}

/// What `encode` needs in registers. Codes are worked out as unsigned, and signed ones are flipped last.
struct Encoder {
  Floats most_steps;
  Shorts zero_point;
  Bytes least_code, flip;
};

/// `steps` are whole, and within `steps_of(coding)`.
HWY_INLINE Encoder encoder_for(const ByteCoding& coding, ValueRange steps) {
  const int32_t zero_point = unsigned_zero_point(coding);
  return {.most_steps = splat(steps.high),
          .zero_point = hn::Set(kShorts, static_cast<int16_t>(zero_point)),
          .least_code = hn::Set(kBytes, static_cast<uint8_t>(zero_point + static_cast<int32_t>(steps.low))),
          .flip = hn::Set(kBytes, sign_flip(coding.is_signed))};
}

/// Rounds four vectors of numbers below 2³¹, has `adjust` work on them in 16 bits, and saturates them to unsigned
/// bytes. NaN gives zero.
template <class Adjust>
HWY_INLINE Bytes round_to_bytes(Floats first, Floats second, Floats third, Floats fourth, const Adjust& adjust) {
#if HWY_TARGET == HWY_AVX3
  const auto pack = [&](Floats a, Floats b) COTAN_INLINE {
    return adjust(Shorts{_mm512_packs_epi32(_mm512_cvtps_epi32(a.raw), _mm512_cvtps_epi32(b.raw))}).raw;
  };
  return Bytes{_mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
                                        _mm512_packus_epi16(pack(first, second), pack(third, fourth)))};
#elif HWY_TARGET == HWY_AVX2
  const auto pack = [&](Floats a, Floats b) COTAN_INLINE {
    return adjust(Shorts{_mm256_packs_epi32(_mm256_cvtps_epi32(a.raw), _mm256_cvtps_epi32(b.raw))}).raw;
  };
  return Bytes{_mm256_permutevar8x32_epi32(_mm256_packus_epi16(pack(first, second), pack(third, fourth)),
                                           _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))};
#elif COTAN_X86_VECTORS
  const auto pack = [&](Floats a, Floats b) COTAN_INLINE {
    return adjust(Shorts{_mm_packs_epi32(_mm_cvtps_epi32(a.raw), _mm_cvtps_epi32(b.raw))}).raw;
  };
  return Bytes{_mm_packus_epi16(pack(first, second), pack(third, fourth))};
#else
  const auto whole = [&](Floats steps) COTAN_INLINE {
    const Floats below_all = splat(-256), floored = hn::IfThenElse(steps > below_all, steps, below_all);
    return hn::BitCast(kShorts, hn::NearestInt(hn::Min(floored, splat(255))));
  };
  const auto pack = [&](Floats a, Floats b) COTAN_INLINE {
    return hn::BitCast(kBytes, hn::Max(adjust(hn::ConcatEven(kShorts, whole(b), whole(a))), hn::Zero(kShorts)));
  };
  return hn::ConcatEven(kBytes, pack(third, fourth), pack(first, second));
#endif
}

/// The codes of four vectors of numbers that were divided by the scale. NaN gets the least code.
HWY_INLINE Bytes encode(const Encoder& encoder, Floats first, Floats second, Floats third, Floats fourth) {
  const auto capped = [&](Floats steps) COTAN_INLINE { return at_most(steps, encoder.most_steps); };
  const Bytes codes = round_to_bytes(capped(first), capped(second), capped(third), capped(fourth),
                                     [&](Shorts steps) COTAN_INLINE { return steps + encoder.zero_point; });
  return hn::Xor(hn::Max(codes, encoder.least_code), encoder.flip);
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

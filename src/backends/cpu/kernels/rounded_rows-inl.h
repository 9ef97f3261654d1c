// Rounds rows of x to integers, with a scale for each unit. Included once per target.
#if defined(COTAN_ROUNDED_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_ROUNDED_ROWS_INL_H
#undef COTAN_ROUNDED_ROWS_INL_H
#else
#define COTAN_ROUNDED_ROWS_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/byte_dot-inl.h"
#include "backends/cpu/kernels/rounded_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

/// Whether tiles multiply 16-bit numbers as `CrossedPairs`. Machines with wider vectors add no quicker than they
/// multiply.
inline constexpr bool kCrossesPairs = HWY_TARGET == HWY_AVX2;

/// What a pair's codes in a `PairScaledUnit` are scaled to, in size and in sum. Rounding may add one. It is even, so
/// that a pair of equal values stays exact.
inline constexpr float kPairLimit = 126;
/// A sum with this has the other term, rounded, in its low bits.
inline constexpr float kRounder = 0x1.8p23F;

HWY_INLINE Ints integers_in(Floats sums_with_rounder) {
  return hn::BitCast(kInts, sums_with_rounder) - hn::BitCast(kInts, splat(kRounder));
}

/// Adds up the lanes that are a multiple of four apart.
template <class Vector>
HWY_INLINE auto fold_to_four(Vector lanes) {
  constexpr hn::Half<hn::DFromV<Vector>> kHalf;
  if constexpr (hn::MaxLanes(kHalf) < 4) {
    return lanes;
  } else {
    return fold_to_four(hn::LowerHalf(kHalf, lanes) + hn::UpperHalf(kHalf, lanes));
  }
}

/// At least a tiny number, by which any code can still be divided. It is not finite unless all values are.
HWY_INLINE float largest_magnitude(const float* values) {
  Ints magnitudes = hn::BitCast(kInts, splat(0x1p-110F));  // as integers, so that a NaN is the largest
  COTAN_UNROLL
  for (int at = 0; at < kUnitCodes; at += kLanes)
    magnitudes = hn::Max(magnitudes, hn::BitCast(kInts, hn::Abs(load(values + at))));
  return hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, magnitudes)));
}

/// The code that the largest of a unit's magnitudes gets. Its sum with a weight stays in 16 bits, and no sum of
/// products leaves 32.
template <class Unit>
HWY_INLINE float largest_code(const IntegerLevels& levels, const float* values, float largest) {
  if (std::is_same_v<Unit, RoundedUnit<int8_t>>) return INT8_MAX;
  if (std::is_same_v<Unit, PairScaledUnit>)
    return kPairLimit * INT8_MAX;  // with its scale, which is a byte even for two such
  if (levels.largest <= UINT8_MAX) return INT16_MAX - UINT8_MAX;
  Floats shares = zeros();
  COTAN_UNROLL
  for (int at = 0; at < kUnitCodes; at += kLanes)
    shares = hn::MulAdd(hn::Abs(load(values + at)), splat(1 / largest), shares);
  const int most_in_all = INT32_MAX / levels.largest - kUnitCodes;  // each code may be rounded up
  return std::min(static_cast<float>(INT16_MAX - levels.largest),
                  std::floor(static_cast<float>(most_in_all) / std::max(1.F, sum_of_lanes(shares))));
}

template <class Code>
HWY_INLINE void store_codes(Ints codes, Code* to) {
  alignas(16) static constexpr uint8_t kPairOrder[16] = {0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15};
  if constexpr (sizeof(Code) == 2)
    codes = hn::BitCast(kInts, hn::TableLookupBytes(hn::BitCast(kBytes, codes), hn::LoadDup128(kBytes, kPairOrder)));
  const hn::Rebind<Code, hn::ScalableTag<int32_t>> narrow;
  hn::StoreU(hn::DemoteTo(narrow, codes), narrow, to);
}

/// In each even lane, the product of its code and the next. The odd lanes are zero.
HWY_INLINE Ints products_of_neighbours(Ints codes) {
  const auto next = hn::ShiftRight<32>(hn::BitCast(hn::ScalableTag<uint64_t>(), codes));
  return multiply_pairs(hn::BitCast(kShorts, codes & hn::Set(kInts, 0xFFFF)), hn::BitCast(kShorts, next));
}

/// Sums over a half of a unit, still spread over the lanes.
struct CodeSums {
  Ints codes, neighbours;
};

template <class Code>
HWY_INLINE Ints round_vector(Floats values, float multiplier, RoundedUnit<Code>& unit, int at) {
  const Ints codes = integers_in(hn::MulAdd(values, splat(multiplier), splat(kRounder)));
  store_codes(codes, unit.codes + at);
  return codes;
}

/// Gives the codes times their pairs' scales.
HWY_INLINE Ints round_vector(Floats values, float multiplier, PairScaledUnit& unit, int at) {
  constexpr float kUpwards = 0.498F;  // not quite a half, so that what is whole but for its last bit stays
  const Floats own = values * splat(multiplier), other = hn::Shuffle2301(own), rounder = splat(kRounder);
  const Floats size = hn::Max(hn::Max(hn::Abs(own), hn::Abs(other)), hn::Max(hn::Abs(own + other), splat(kPairLimit)));
  const Floats scales = hn::MulAdd(size, splat(1 / kPairLimit), splat(kUpwards)) + rounder;
  const Floats codes = own / (scales - rounder) + rounder;
  store_codes(integers_in(codes), unit.codes + at);
  store_codes(hn::OddEven(hn::Zero(kInts), integers_in(scales)), unit.pair_scales + at);
  return integers_in(hn::MulAdd(codes - rounder, scales - rounder, rounder));
}

template <class Unit>
HWY_INLINE CodeSums round_half(const float* values, float multiplier, int half, Unit& unit) {
  CodeSums sums{hn::Zero(kInts), hn::Zero(kInts)};
  COTAN_UNROLL
  for (int at = half * kHalfCodes; at < (half + 1) * kHalfCodes; at += kLanes) {
    const Ints codes = round_vector(load(values + at), multiplier, unit, at);
    sums.codes += codes;
    if constexpr (kCrossesPairs && sizeof(unit.codes[0]) == 2) sums.neighbours -= products_of_neighbours(codes);
  }
  return sums;
}

/// Fills in what a unit has for one of its groups.
template <class Code>
HWY_INLINE void note_sums(const CodeSums& sums, float scale, const IntegerLevels& levels, int half,
                          RoundedUnit<Code>& unit) {
  uint32_t four[4];  // unsigned, since the codes of a NaN may be anything
  hn::StoreU(fold_to_four(hn::BitCast(kWords, sums.codes)), hn::Full128<uint32_t>(), four);
  const uint32_t first = four[0] + four[1], second = four[2] + four[3];
  const float sum = static_cast<float>(static_cast<int32_t>(first + second)) * scale;
  unit.sums[half] = sum;
  unit.zero_terms[half] = -levels.zero * sum;
  if constexpr (sizeof(Code) == 1) {
    unit.starts[half] = static_cast<int32_t>((-levels.center * first & 0xFFFF) | -levels.center * second << 16);
  } else {
    unit.starts[half] = kCrossesPairs ? hn::GetLane(hn::SumOfLanes(kInts, sums.neighbours)) : 0;
  }
}

/// It goes over the units three times, since one pass would be a chain too long for the processor to overlap. A unit
/// with a NaN or an infinity gets NaN for a scale, and so do the row's results.
template <class Unit>
HWY_INLINE void round_units(const float* values, int count, const IntegerLevels& levels, bool are_split, Unit* units,
                            int64_t stride) {
  float scales[kChunkUnits], multipliers[kChunkUnits];
  for (int at = 0; at < count; ++at) {
    const float largest = largest_magnitude(values + at * kUnitCodes);
    const float code = largest_code<Unit>(levels, values + at * kUnitCodes, largest);
    scales[at] = largest * (1 / code) + 0 * largest;
    multipliers[at] = code / largest;
  }
  CodeSums sums[kChunkUnits][2];
  for (int at = 0; at < count; ++at) {
    COTAN_UNROLL
    for (int half = 0; half < 2; ++half)
      sums[at][half] = round_half(values + at * kUnitCodes, multipliers[at], half, units[at * stride]);
  }
  for (int at = 0; at < count; ++at) {
    Unit& unit = units[at * stride];
    const auto& [first, second] = sums[at];
    unit.scale = scales[at] * levels.step;
    if (are_split) {
      note_sums(first, scales[at], levels, 0, unit);
      note_sums(second, scales[at], levels, 1, unit);
    } else {
      note_sums({first.codes + second.codes, first.neighbours + second.neighbours}, scales[at], levels, 0, unit);
    }
  }
}

template <class Unit>
void round_row(const CodePanels& panels, const IntegerLevels& levels, const float* row, void* units,
               int64_t unit_stride, int64_t chunk_stride) {
  auto* to = static_cast<Unit*>(units);
  for (const CodePanels::Chunk& chunk : panels.chunks) {
    const auto start_of = [&](int half) { return row + std::min(chunk.places[half], panels.shape.depth); };
    const bool is_whole = start_of(kChunkHalves) - start_of(0) == chunk.units * kUnitCodes;
    float padded[kChunkCodes];
    if (!is_whole) {
      std::ranges::fill(padded, 0);
      for (int half = 0; half < kChunkHalves; ++half)
        std::copy(start_of(half), start_of(half + 1), padded + half * kHalfCodes);
    }
    round_units(is_whole ? start_of(0) : padded, chunk.units, levels, panels.splits_units, to, unit_stride);
    to += chunk_stride;
  }
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

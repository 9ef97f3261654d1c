// Reads vectors of codes, scales and offsets out of a panel. Each lane is one of its rows. Included once per target.
#if defined(COTAN_CODE_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_CODE_PANELS_INL_H
#undef COTAN_CODE_PANELS_INL_H
#else
#define COTAN_CODE_PANELS_INL_H
#endif

#include <utility>

#include "backends/cpu/kernels/byte_dot-inl.h"
#include "backends/cpu/kernels/code_panels.h"
#include "backends/cpu/kernels/halves-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

inline constexpr int kVectorsPerPanel = kPanelRows / kLanes;

/// Calls `body` with each number below `Count`, as a constant.
template <int Count, class Body>
HWY_INLINE void for_each_constant(const Body& body) {
  if constexpr (Count > 0) {
    for_each_constant<Count - 1>(body);
    body(std::integral_constant<int, Count - 1>());
  }
}

// Codes

/// A quad of codes in each lane, one to a byte. `unit` points at the first lane's bytes of the first line.
template <int Bits, int Quad>
HWY_INLINE Words load_quad(const uint8_t* unit) {
  Words codes = hn::Zero(kWords);
  for_each_constant<kUnitPieces<Bits>.size()>([&](auto index) COTAN_INLINE {
    constexpr UnitPiece kPiece = kUnitPieces<Bits>[index()];
    if constexpr (kPiece.quad == Quad) {
      Words bits = hn::BitCast(kWords, load(unit + kPiece.line * kLineBytes));
      if constexpr (kPiece.line_bit > 0) bits = hn::ShiftRight<kPiece.line_bit - kPiece.code_bit>(bits);
      if constexpr (Bits < 8) bits &= hn::Set(kWords, kPiece.mask << kPiece.code_bit);
      codes = kPiece.code_bit == 0 ? bits : codes | bits;
    }
  });
  return codes;
}

/// The numbers of a quad in 16 bits each: the first and third, and the second and fourth.
struct QuadPairs {
  Words even, odd;
};

HWY_INLINE QuadPairs widen_quad(Words bytes) {
  const hn::ScalableTag<uint16_t> halves;
  return {bytes & hn::Set(kWords, 0x00FF00FF), hn::BitCast(kWords, hn::ShiftRight<8>(hn::BitCast(halves, bytes)))};
}

/// A byte for each of the 16 codes.
class ByteTable {
 public:
  explicit ByteTable(const std::array<uint8_t, 16>& entries) : entries_(hn::LoadDup128(kBytes, entries.data())) {}
  HWY_INLINE Words operator[](Words codes) const {
    return hn::BitCast(kWords, hn::TableLookupBytes(entries_, hn::BitCast(kBytes, codes)));
  }

 private:
  Bytes entries_;
};

/// The numbers that have these low and high bytes.
HWY_INLINE QuadPairs join_bytes(Words low, Words high) {
  const hn::ScalableTag<uint16_t> halves;
  const auto [even, odd] = widen_quad(low);
  return {even | hn::BitCast(kWords, hn::ShiftLeft<8>(hn::BitCast(halves, high))),
          odd | hn::AndNot(hn::Set(kWords, 0x00FF00FF), high)};
}

// Scales and offsets

/// Widens a chunk's scales or offsets, which start at `at`, and multiplies them by the block's factors.
HWY_INLINE void widen_factors(FactorType type, const uint8_t* at, int groups, const Floats (&block)[kVectorsPerPanel],
                              float* to) {
  const auto each = [&](auto number, const auto& widen) COTAN_INLINE {
    const auto* from = reinterpret_cast<const decltype(number)*>(at);
    for (int group = 0; group < groups; ++group, from += kPanelRows, to += kPanelRows) {
      COTAN_UNROLL
      for (int vector = 0; vector < kVectorsPerPanel; ++vector)
        store(widen(from + vector * kLanes) * block[vector], to + vector * kLanes);
    }
  };
  const auto bytes = [](const auto* from) COTAN_INLINE {
    using Byte = std::remove_cvref_t<decltype(*from)>;
    return hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<Byte, hn::ScalableTag<int32_t>>(), from));
  };
  const auto numbers = [&](const auto* from) COTAN_INLINE { return hn::ConvertTo(kFloats, bytes(from)); };
  switch (type) {
    case FactorType::F32: return each(float{}, [](const float* from) COTAN_INLINE { return load(from); });
    case FactorType::F16:
      return each(uint16_t{}, [](const uint16_t* from) COTAN_INLINE { return load_halves<DType::F16>(from); });
    case FactorType::BF16:
      return each(uint16_t{}, [](const uint16_t* from) COTAN_INLINE { return load_halves<DType::BF16>(from); });
    case FactorType::U8: return each(uint8_t{}, numbers);
    case FactorType::I8: return each(int8_t{}, numbers);
    case FactorType::LowNibble:
      return each(uint8_t{}, [&](const uint8_t* from)
                                 COTAN_INLINE { return hn::ConvertTo(kFloats, bytes(from) & hn::Set(kInts, 15)); });
    case FactorType::HighNibble:
      return each(uint8_t{}, [&](const uint8_t* from)
                                 COTAN_INLINE { return hn::ConvertTo(kFloats, hn::ShiftRight<4>(bytes(from))); });
    case FactorType::None: return;
  }
}

/// The scale and any offset of each of a chunk's groups, for each of the panel's rows.
struct alignas(kLineBytes) ChunkFactors {
  float scales[kChunkHalves][kPanelRows], offsets[kChunkHalves][kPanelRows];

  HWY_INLINE Floats scale(int group, int lane) const { return load(&scales[group][lane]); }
  HWY_INLINE Floats offset(int group, int lane) const { return load(&offsets[group][lane]); }
};

HWY_NOINLINE inline void read_factors(const CodePanels& panels, const CodePanels::Chunk& chunk, const uint8_t* panel,
                                      ChunkFactors& factors) {
  const auto* halves = reinterpret_cast<const uint16_t*>(panel + chunk.start);
  Floats block[kVectorsPerPanel];
  COTAN_UNROLL
  for (int vector = 0; vector < kVectorsPerPanel; ++vector)
    block[vector] = panels.has_block_factors ? load_halves<DType::F16>(halves + vector * kLanes) : splat(1);
  widen_factors(panels.scale_type, panel + chunk.scales_at, chunk.groups, block, factors.scales[0]);
  if (panels.offset_type == FactorType::None) return;
  COTAN_UNROLL
  for (int vector = 0; vector < kVectorsPerPanel; ++vector)
    if (panels.has_block_factors)
      block[vector] = hn::Neg(load_halves<DType::F16>(halves + kPanelRows + vector * kLanes));
  widen_factors(panels.offset_type, panel + chunk.offsets_at, chunk.groups, block, factors.offsets[0]);
}

/// A chunk's scales or offsets in one panel, as floats or in one of the commonest stored types. Each is widened when
/// it is asked for, which suits a product that uses it once.
struct Factors {
  FactorType type;
  const uint8_t* first;
  Floats block[kVectorsPerPanel];  ///< What bytes are multiplied by.

  HWY_INLINE Floats operator()(int group, int lane) const {
    const int at = group * kPanelRows + lane;
    if (type == FactorType::F16) return load_halves<DType::F16>(reinterpret_cast<const uint16_t*>(first) + at);
    if (type == FactorType::F32) return load(reinterpret_cast<const float*>(first) + at);
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, decltype(kInts)>(), reinterpret_cast<const int8_t*>(first) + at);
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, bytes)) * block[lane / kLanes];
  }
};

/// The same as `ChunkFactors`, but where they lie if they can be.
struct StreamFactors {
  Factors scales, offsets;
  ChunkFactors widened;  ///< For the rarer types.

  HWY_INLINE void find(const CodePanels& coding, const CodePanels::Chunk& chunk, const uint8_t* panel) {
    using enum FactorType;
    const auto is_common = [&](FactorType type) {
      return type == None || type == F16 || type == F32 || (type == I8 && coding.has_block_factors);
    };
    if (!is_common(coding.scale_type) || !is_common(coding.offset_type)) {
      read_factors(coding, chunk, panel, widened);
      scales.type = F32, scales.first = reinterpret_cast<const uint8_t*>(widened.scales);
      offsets.type = F32, offsets.first = reinterpret_cast<const uint8_t*>(widened.offsets);
      return;
    }
    scales.type = coding.scale_type, scales.first = panel + chunk.scales_at;
    offsets.type = coding.offset_type, offsets.first = panel + chunk.offsets_at;
    if (!coding.has_block_factors) return;
    const auto* halves = reinterpret_cast<const uint16_t*>(panel + chunk.start);
    COTAN_UNROLL
    for (int vector = 0; vector < kVectorsPerPanel; ++vector) {
      scales.block[vector] = load_halves<DType::F16>(halves + vector * kLanes);
      if (offsets.type != None)
        offsets.block[vector] = hn::Neg(load_halves<DType::F16>(halves + kPanelRows + vector * kLanes));
    }
  }
};

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

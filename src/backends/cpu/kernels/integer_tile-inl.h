// What the register tiles of integer products share. Included once per target.
#if defined(COTAN_INTEGER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_INTEGER_TILE_INL_H
#undef COTAN_INTEGER_TILE_INL_H
#else
#define COTAN_INTEGER_TILE_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "backends/cpu/kernels/byte_dot-inl.h"
#include "backends/cpu/kernels/integer_block.h"
#include "backends/cpu/kernels/microkernel.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

// Six rows of this many vectors leave four registers of 16, or eight of 32, for the operands.
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;
inline constexpr int64_t kTurnBytes = kTurnDepth * kIntegerPanelColumns;

/// How far the quads of a column are from those of the first, in the same line.
HWY_INLINE int64_t offset_of_column(uint64_t column, int64_t panel_bytes) {
  return column / kIntegerPanelColumns * panel_bytes + column % kIntegerPanelColumns * kQuadDepth;
}

// A row's run is read in pieces: vectors that are no longer than it.
using PieceTag = hn::CappedTag<uint8_t, kRunDepth>;
using PieceShorts = hn::Vec<hn::Repartition<int16_t, PieceTag>>;
inline constexpr PieceTag kPiece;
inline constexpr hn::Repartition<int16_t, PieceTag> kPieceShorts;
inline constexpr int64_t kPieceBytes = hn::MaxLanes(kPiece);

/// A piece's bytes at even and at odd depths, plus an offset.
struct WidePiece {
  PieceShorts even, odd;
};

HWY_INLINE WidePiece widen_piece(const uint8_t* from, PieceShorts offset) {
  const auto both = hn::BitCast(hn::Repartition<hwy::MakeWide<LeftByte>, PieceTag>(), hn::LoadU(kPiece, from));
  PieceShorts even = hn::And(hn::BitCast(kPieceShorts, both), hn::Set(kPieceShorts, 255));
  if (std::is_signed_v<LeftByte>) even = hn::ShiftRight<8>(hn::ShiftLeft<8>(even));
  return {even + offset, hn::BitCast(kPieceShorts, hn::ShiftRight<8>(both)) + offset};
}

/// A bit for each lane.
template <class Tag>
HWY_INLINE uint64_t bits_of(Tag tag, hn::Mask<Tag> mask) {
  uint64_t bits = 0;
  hn::StoreMaskBits(tag, mask, reinterpret_cast<uint8_t*>(&bits));
  return bits;
}

/// Has a value computed here, and not where it is used. Zen 3 is quicker when two products precede their sums.
template <class Vector>
HWY_INLINE Vector computed_now(Vector value) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = value.raw;
  asm volatile("" : "+v"(raw));
  value.raw = raw;
#endif
  return value;
}

/// sum += sum_pairs(term). With 16 registers, a tile has none to spare for the ones that this multiplies by.
HWY_INLINE void accumulate_pairs(Ints& sum, Shorts term) {
#if HWY_TARGET == HWY_AVX2
  static constexpr __v16hi kOnes = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  asm volatile("vpmaddwd %1, %0, %0" : "+v"(term.raw) : "m"(kOnes));
  accumulate(sum, hn::BitCast(kInts, term));
#else
  accumulate(sum, sum_pairs(term));
#endif
}

/// Rows by Vectors sums, which stay in registers.
template <class Vector, int Rows, int Vectors>
struct IntegerTile {
  Vector sums[Rows][Vectors];

  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) body(sums[row][vector], row, vector * kLanes);
    }
  }

  HWY_INLINE void load_from(const int32_t* from, int64_t stride) {
    for_each([&](Ints& sum, int row, int column) COTAN_INLINE {
      if (row > 0 && column == 0) keep_in_register(from += stride);
      sum = load(from + column);
    });
  }

  HWY_INLINE void store_to(int32_t* to) {
    keep_in_register(to);
    for_each([&](Ints sum, int row, int column) COTAN_INLINE { store(sum, to + row * kSlabColumns + column); });
  }
};

/// Prefetches a share of one panel of the next chunk, a step at each turn.
struct Walk {
  uintptr_t at;  // not a pointer, since it may leave the weights
  int64_t step;

  HWY_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
  }
};

HWY_INLINE void prefetch_rows(const RowsAhead& ahead, int64_t first_row, int rows) {
  for (int64_t at = 0; at < ahead.bytes; at += kCacheLineBytes) {
    Walk walk{ahead.first + first_row * ahead.stride + at, ahead.stride};
    COTAN_UNROLL
    for (int row = 0; row < rows; ++row) walk.advance();
  }
}

template <int Value>
using Count = std::integral_constant<int, Value>;

/// Calls `body(Count<rows>, Count<vectors>, first_row, walk)` on strips that cover a block. `vectors` is the width of
/// their tiles, and `walk` is for the first tile.
template <int StripRows = kStripRows, int Vectors = kTileVectors, class Body>
HWY_INLINE void for_each_strip(const IntegerBlock& block, const Body& body) {
  if constexpr (Vectors * kLanes > kIntegerPanelColumns)
    if (block.columns <= (Vectors - 1) * kLanes) return for_each_strip<StripRows, Vectors - 1>(block, body);
  // A tile prefetches for one of its own panels, and strips take turns at which.
  constexpr uint64_t kPanels = ceil_div(Vectors * kLanes, kIntegerPanelColumns);
  const uint32_t sharers = std::max<uint64_t>(1, block.strips / kPanels),
                 step = (uint32_t{kTurnBytes} + sharers - 1) / sharers;
  const int64_t share = block.a.depth / kTurnDepth * step;
  int64_t row = 0;
  const auto take_strips = [&](auto rows) COTAN_INLINE {
    for (; row + rows <= block.a.count; row += rows) {
      prefetch_rows(block.residual, row, rows);
      const uint64_t strip = block.first_strip + row / StripRows;
      const uintptr_t panel = reinterpret_cast<uintptr_t>(block.next_b) + strip % kPanels * block.panel_bytes;
      body(rows, Count<Vectors>(), row, Walk{panel + strip / kPanels * share, step});
    }
  };
  take_strips(Count<StripRows>());
  if constexpr (StripRows > 4) take_strips(Count<2>());
  take_strips(Count<1>());
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The register tiles of integer products.
//
// With a dot-product instruction a tile is one loop. Without, each run of each tile is summed in the quickest way that
// its bounds prove exact:
//
//   narrow   pmaddubsw, paddw            2 instructions a vector of quads   neither energy nor peak exceeds the bounds
//   paired   pmaddubsw, pmaddwd, paddd   3                                  the peak does not
//   wide     pmaddwd, paddd, twice       4                                  always
#include "backends/cpu/kernels/integer_microkernel.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/microkernel.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_runs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// Six rows of this many vectors leave four registers of 16, or eight of 32, for the operands.
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kTilePanels = ceil_div(kTileColumns, kIntegerPanelColumns);
constexpr int64_t kTurnBytes = kTurnDepth * kIntegerPanelColumns;

/// A strip's runs in 16 bits: for each row, the even depths and then the odd ones.
using WideRuns = int16_t[kMostRuns][kStripRows][2][kRunDepth / 2];

/// Sets of runs, in which run r is bit 2r.
struct RunKinds {
  uint32_t narrow, paired, wide;
};

template <class Body>
HWY_INLINE void for_each_run(uint32_t runs, const Body& body) {
  for (; runs != 0; runs &= runs - 1) body(int64_t{std::countr_zero(runs) >> 1});
}

/// Has a value computed here, and not where it is used. Zen 3 is quicker when a row's products precede its sums.
template <class Vector>
HWY_INLINE Vector computed_now(Vector value) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = value.raw;
  asm volatile("" : "+v"(raw));
  value.raw = raw;
#endif
  return value;
}

/// Prefetches a tile's share of the next block of B, a little at each turn.
struct Walk {
  uintptr_t at;  // not a pointer, since it may leave the weights
  int64_t step;

  HWY_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
  }
};

/// Where a tile is in A and in B.
template <int Rows>
struct Cursor {
  const uint8_t *a[Rows], *b;
  int64_t panel_bytes;

  HWY_INLINE void advance(int64_t depth) {
    COTAN_UNROLL
    for (const uint8_t*& row : a) keep_in_register(row += depth);
    keep_in_register(b += depth * kIntegerPanelColumns);
  }

  HWY_INLINE LeftBytes left(int row, int quad) const { return splat_quad(kLeftBytes, a[row] + quad * kQuadDepth); }

  HWY_INLINE const int8_t* right(int vector, int quad) const {
    const int64_t panel = vector * kLanes / kIntegerPanelColumns, column = vector * kLanes % kIntegerPanelColumns;
    return reinterpret_cast<const int8_t*>(b + panel * panel_bytes + quad * kPanelLineBytes + column * kQuadDepth);
  }
};

/// Rows by Vectors sums, which stay in registers.
template <class Vector, int Rows, int Vectors>
struct Tile {
  Vector sums[Rows][Vectors];

  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) body(sums[row][vector], row, vector * kLanes);
    }
  }

  /// Calls `add(sum, multiply(left(row), right(vector)), column)` on every sum.
  template <class Left, class Right, class Multiply, class Add>
  HWY_INLINE void outer_product(const Left& left, const Right& right, const Multiply& multiply, const Add& add) {
    decltype(right(0)) rights[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) rights[vector] = right(vector);
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto factor = left(row);
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; vector += 2) {
        const int other = std::min(vector + 1, Vectors - 1);
        const auto first = computed_now(multiply(factor, rights[vector]));
        const auto second = other > vector ? computed_now(multiply(factor, rights[other])) : first;
        add(sums[row][vector], first, vector * kLanes);
        if (other > vector) add(sums[row][other], second, other * kLanes);
      }
    }
  }
};

/// One tile of a block.
template <int Rows, int Vectors>
class TileProduct {
 public:
  HWY_INLINE TileProduct(const IntegerBlock& block, int64_t row, int64_t column, Walk walk)
      : block_(block),
        a_(block.a.data + row * block.a.stride),
        b_(block.b + column / kIntegerPanelColumns * block.panel_bytes + column % kIntegerPanelColumns * kQuadDepth),
        sums_(block.sums + row * kSlabColumns + column),
        row_(row),
        column_(column),
        walk_(walk) {}

  HWY_INLINE void multiply_by_dots() {
    Sums tile;
    load_addend(tile);
    Cursor<Rows> cursor = cursor_at(0);
    for (const uint8_t* end = cursor.a[0] + block_.a.depth; cursor.a[0] != end; cursor.advance(kTurnDepth)) {
      walk_.advance();
      COTAN_UNROLL
      for (int quad = 0; quad < kTurnDepth / kQuadDepth; ++quad) {
        SignedBytes rights[Vectors];
        COTAN_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) rights[vector] = load(cursor.right(vector, quad));
        LeftBytes left;
        tile.for_each([&](Ints& sum, int row, int column) COTAN_INLINE {
          if (column == 0) left = cursor.left(row, quad);
          add_quads<true>(sum, left, rights[column / kLanes]);
        });
      }
    }
    store_sums(tile);
  }

  HWY_INLINE void multiply_by_runs(RunKinds kinds, const WideRuns& wide) {
    Sums tile;
    load_addend(tile);
    for_each_run(kinds.paired, [&](int64_t run) COTAN_INLINE { add_paired_run(tile, run); });
    for_each_run(kinds.wide, [&](int64_t run) COTAN_INLINE { add_wide_run(tile, run, wide); });
    store_sums(tile);
    for_each_run(kinds.narrow, [&](int64_t run) COTAN_INLINE { add_narrow_run(run); });
  }

 private:
  using Sums = Tile<Ints, Rows, Vectors>;

  HWY_INLINE Cursor<Rows> cursor_at(int64_t run) const {
    Cursor<Rows> cursor{.b = b_ + run * kRunBytes, .panel_bytes = block_.panel_bytes};
    const uint8_t* a = a_ + run * kRunDepth;
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row, a += block_.a.stride) keep_in_register(a), cursor.a[row] = a;
    keep_in_register(cursor.b);
    return cursor;
  }

  HWY_INLINE int64_t depth_of(int64_t run) const { return std::min(kRunDepth, block_.a.depth - run * kRunDepth); }

  HWY_INLINE void load_addend(Sums& tile) const {
    const int32_t* addend = block_.addend + row_ * block_.addend_stride + column_;
    tile.for_each([&](Ints& sum, int row, int column) COTAN_INLINE {
      if (row > 0 && column == 0) keep_in_register(addend += block_.addend_stride);
      sum = load(addend + column);
    });
  }

  HWY_INLINE void store_sums(Sums& tile) const {
    int32_t* sums = sums_;
    keep_in_register(sums);
    tile.for_each([&](Ints sum, int row, int column) COTAN_INLINE { store(sum, sums + row * kSlabColumns + column); });
  }

  /// A lane may wrap on the way, but it starts from the zero point's offset, and so ends at a sum that fits.
  HWY_INLINE void add_narrow_run(int64_t run) {
    Tile<Shorts, Rows, Vectors> tile;
    const Cursor<Rows> cursor = cursor_at(run);
    const auto add_quad = [&](int quad, const auto& add) COTAN_INLINE {
      tile.outer_product([&](int row) COTAN_INLINE { return cursor.left(row, quad); },
                         [&](int vector) COTAN_INLINE { return load(cursor.right(vector, quad)); },
                         [](LeftBytes a, SignedBytes b) COTAN_INLINE { return multiply_pairs(a, b); }, add);
    };
    if (block_.offsets) {
      const int16_t* offsets = block_.offsets->halves[run] + 2 * column_;
      add_quad(0, [&](Shorts& sum, Shorts term, int column)
                      COTAN_INLINE { sum = computed_now(term + load(offsets + 2 * column)); });
    } else {
      add_quad(0, [](Shorts& sum, Shorts term, int) COTAN_INLINE { sum = term; });
    }
    COTAN_UNROLL
    for (int quad = 1; quad < kRunDepth / kQuadDepth; ++quad) {
      if (quad % 2 == 1) walk_.advance();
      add_quad(quad, [](Shorts& sum, Shorts term, int) COTAN_INLINE { accumulate(sum, term); });
    }
    int32_t* sums = sums_;
    keep_in_register(sums);
    tile.for_each([&](Shorts sum, int row, int column) COTAN_INLINE {
      int32_t* at = sums + row * kSlabColumns + column;
      store(sum_pairs(sum) + load(at), at);
    });
  }

  HWY_INLINE void add_paired_run(Sums& tile, int64_t run) {
    if (block_.offsets)
      tile.for_each([offsets = block_.offsets->whole[run] + column_](Ints& sum, int, int column)
                        COTAN_INLINE { accumulate(sum, load(offsets + column)); });
    Cursor<Rows> cursor = cursor_at(run);
    for (const uint8_t* end = cursor.a[0] + depth_of(run); cursor.a[0] != end; cursor.advance(kTurnDepth)) {
      walk_.advance();
      COTAN_UNROLL
      for (int quad = 0; quad < kTurnDepth / kQuadDepth; ++quad)
        tile.outer_product([&](int row) COTAN_INLINE { return cursor.left(row, quad); },
                           [&](int vector) COTAN_INLINE { return load(cursor.right(vector, quad)); },
                           [](LeftBytes a, SignedBytes b) COTAN_INLINE { return sum_pairs(multiply_pairs(a, b)); },
                           [](Ints& sum, Ints term, int) COTAN_INLINE { accumulate(sum, term); });
    }
  }

  /// Shifting B's 16-bit lanes right leaves its odd depths. For the even ones, it is read from one byte earlier.
  HWY_INLINE void add_wide_run(Sums& tile, int64_t run, const WideRuns& wide) {
    Cursor<Rows> cursor{.b = b_ + run * kRunBytes, .panel_bytes = block_.panel_bytes};
    const int16_t* a = wide[run][0][0];
    for (const int16_t* end = a + depth_of(run) / 2; a != end; a += kQuadDepth / 2, cursor.b += kPanelLineBytes) {
      keep_in_register(a), keep_in_register(cursor.b);
      COTAN_UNROLL
      for (int odd = 0; odd < 2; ++odd)
        tile.outer_product([&](int row)
                               COTAN_INLINE { return splat_quad(kShorts, a + (2 * row + odd) * (kRunDepth / 2)); },
                           [&](int vector) COTAN_INLINE {
                             return hn::ShiftRight<8>(hn::BitCast(kShorts, load(cursor.right(vector, 0) + odd - 1)));
                           },
                           [](Shorts a, Shorts b) COTAN_INLINE { return multiply_pairs(a, b); },
                           [](Ints& sum, Ints term, int) COTAN_INLINE { accumulate(sum, term); });
    }
    COTAN_UNROLL
    for (int turn = 0; turn < kRunDepth / kTurnDepth; ++turn) walk_.advance();
  }

  const IntegerBlock& block_;
  const uint8_t *a_, *b_;
  int32_t* sums_;
  int64_t row_, column_;
  Walk walk_;
};

/// Compares a strip's bounds with those of the panels that `columns` columns from `column` on lie in.
HWY_INLINE RunKinds classify(const IntegerBlock& block, int64_t strip, int64_t column, int64_t columns) {
  const auto* sizes = reinterpret_cast<const int16_t*>(block.a_bounds + strip * block.a_bounds_stride);
  const auto* first =
      reinterpret_cast<const uint8_t*>(block.b_bounds) + column / kIntegerPanelColumns * block.panel_bytes;
  const int64_t runs = (block.a.depth + kRunDepth - 1) / uint64_t{kRunDepth};
  uint32_t exceeded = 0;  // for run r, bit 2r is the energy's and the next is the peak's
  for (int64_t run = 0; run < runs; run += kLanes) {
    Shorts allowed = load(reinterpret_cast<const int16_t*>(first) + 2 * run);
    for (int64_t panel = 1; panel * kIntegerPanelColumns < columns; ++panel)
      allowed = hn::Min(allowed, load(reinterpret_cast<const int16_t*>(first + panel * block.panel_bytes) + 2 * run));
    uint64_t bits = 0;
    hn::StoreMaskBits(kShorts, load(sizes + 2 * run) > allowed, reinterpret_cast<uint8_t*>(&bits));
    exceeded |= bits << 2 * run;
  }
  const auto all = static_cast<uint32_t>(((uint64_t{1} << 2 * runs) - 1) & 0x55555555), wide = all & exceeded >> 1;
  return {.narrow = all & ~wide & ~exceeded, .paired = all & ~wide & exceeded, .wide = wide};
}

template <int Rows>
HWY_INLINE void widen(const ByteRows& a, int64_t first_row, uint32_t runs, WideRuns& wide) {
  const PieceShorts zero_point = hn::Set(kPieceShorts, static_cast<int16_t>(a.zero_point));
  for_each_run(runs, [&](int64_t run) COTAN_INLINE {
    const uint8_t* from = a.data + first_row * a.stride + run * kRunDepth;
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row, from += a.stride) {
      for (int64_t at = 0; at < kRunDepth; at += kPieceBytes) {
        const WidePiece piece = widen_piece(from + at, zero_point);
        hn::StoreU(piece.even, kPieceShorts, wide[run][row][0] + at / 2);
        hn::StoreU(piece.odd, kPieceShorts, wide[run][row][1] + at / 2);
      }
    }
  });
}

template <int Rows>
HWY_INLINE void prefetch(const RowsAhead& rows, int64_t first_row) {
  for (int64_t at = 0; at < rows.bytes; at += kCacheLineBytes) {
    uintptr_t line = rows.first + first_row * rows.stride + at;
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row, line += rows.stride)
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
  }
}

/// Multiplies the rows from `row` on, for as long as there are `Rows` of them, and says where it stopped.
template <bool kDot, int Rows, int Vectors>
HWY_NOINLINE int64_t multiply_strips(const IntegerBlock& block, int64_t row) {
  // A tile prefetches for one of its own panels, and strips take turns at which.
  const uint32_t sharers = std::max<int64_t>(1, block.strips / kTilePanels),
                 step = (kTurnBytes + sharers - 1) / sharers;
  const int64_t share = block.a.depth / kTurnDepth * step;
  for (uint64_t strip = row / kStripRows; row + Rows <= block.a.count; row += Rows, ++strip) {
    prefetch<Rows>(block.result, row);
    prefetch<Rows>(block.residual, row);
    const uint64_t turn = block.first_strip + strip;
    const uintptr_t ahead =
        reinterpret_cast<uintptr_t>(block.next_b) + turn % kTilePanels * block.panel_bytes + turn / kTilePanels * share;
    alignas(kCacheLineBytes) WideRuns wide;
    uint32_t widened = 0;
    for (int64_t column = 0; column < block.columns; column += kTileColumns) {
      TileProduct<Rows, Vectors> tile(block, row, column,
                                      {ahead + column / kIntegerPanelColumns * block.panel_bytes, step});
      if constexpr (kDot) {
        tile.multiply_by_dots();
      } else {
        const RunKinds kinds = classify(block, strip, column, Vectors * kLanes);
        widen<Rows>(block.a, row, kinds.wide & ~widened, wide);
        widened |= kinds.wide;
        tile.multiply_by_runs(kinds, wide);
      }
    }
  }
  return row;
}

template <bool kDot, int Vectors = kTileVectors>
void multiply(const IntegerBlock& block) {
  if constexpr (Vectors * kLanes > kIntegerPanelColumns)
    if (block.columns <= (Vectors - 1) * kLanes) return multiply<kDot, Vectors - 1>(block);
  int64_t row = 0;
  if (block.a.count >= kStripRows) row = multiply_strips<kDot, kStripRows, Vectors>(block, row);
  if (block.a.count - row >= 4) row = multiply_strips<kDot, 4, Vectors>(block, row);
  if (block.a.count - row >= 2) row = multiply_strips<kDot, 2, Vectors>(block, row);
  if (block.a.count - row >= 1) multiply_strips<kDot, 1, Vectors>(block, row);
}

void find_offsets(const IntegerBlock& block, RunOffsets& offsets) {
  const Shorts factor = hn::Set(kShorts, static_cast<int16_t>(-block.a.zero_point));
  const int64_t depth = block.a.depth;
  for (int64_t column = 0; column < round_up(block.columns, kIntegerPanelColumns); column += kLanes) {
    const auto* b = reinterpret_cast<const int8_t*>(block.b) + column / kIntegerPanelColumns * block.panel_bytes +
                    column % kIntegerPanelColumns * kQuadDepth;
    for (int64_t run = 0, k = 0; k < depth; ++run) {
      Shorts sum = hn::Zero(kShorts);
      for (const int64_t end = std::min(depth, k + kRunDepth); k < end; k += kTurnDepth, b += kTurnBytes)
        sum += multiply_pairs(hn::Set(kLeftBytes, 1), load(b)) +
               multiply_pairs(hn::Set(kLeftBytes, 1), load(b + kPanelLineBytes));
      const hn::ScalableTag<uint16_t> wrapping;
      store(hn::BitCast(kShorts, hn::BitCast(wrapping, sum) * hn::BitCast(wrapping, factor)),
            offsets.halves[run] + 2 * column);
      store(multiply_pairs(sum, factor), offsets.whole[run] + column);
    }
  }
}

void subtract_products(const int32_t* from, const int32_t* row_factors, int64_t rows, const int32_t* column_factors,
                       int64_t columns, int32_t* to) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    const Ints first = load(from + column), factors = load(column_factors + column);
    for (int64_t row = 0; row < rows; ++row)
      store(first - factors * hn::Set(kInts, row_factors[row]), to + row * kSlabColumns + column);
  }
}

const IntegerMicrokernels& integer_microkernel_table(bool has_dot) {
  static constexpr IntegerMicrokernels kByRuns{multiply<false>, find_offsets, subtract_products};
  static constexpr IntegerMicrokernels kByDots{multiply<kMayHaveDot>, find_offsets, subtract_products};
  return has_dot ? kByDots : kByRuns;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const IntegerMicrokernels& integer_microkernels(Isa isa) {
  return COTAN_DISPATCH(isa, integer_microkernel_table)(has_dot_product(isa));
}

}  // namespace cotan::cpu
#endif

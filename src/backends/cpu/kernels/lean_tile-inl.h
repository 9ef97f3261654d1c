// A register tile that costs little to start and to finish, for shallow and narrow products. Included once per target.
//
// The usual tile spends some 200 instructions on unrolling and prefetching, which at a depth of 16 is a third of its
// time. This one has one plain loop. It also spans a panel and a half, so that an odd vector is not left by itself.
#if defined(COTAN_LEAN_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_LEAN_TILE_INL_H
#undef COTAN_LEAN_TILE_INL_H
#else
#define COTAN_LEAN_TILE_INL_H
#endif

#include "backends/cpu/kernels/tile-inl.h"
#include "backends/cpu/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::lean {

using tiles::kPanelColumns;
using tiles::kPanelVectors;

// Three vectors by so many rows fill 16 registers. Such strips also end a block that is no multiple of the usual ones.
inline constexpr int kShortRows = 4;

/// Whether a product's last three vectors should be one tile.
HWY_INLINE bool ends_in_three(const BlockProduct& p) {
  const int64_t vectors = ceil_div(p.columns, kLanes);
  return kPanelVectors == 2 && vectors >= 3 && vectors % 2 != 0;
}

/// Only the depth and the columns decide, so a row gets the same bits in whatever block it is.
HWY_INLINE bool suits(const BlockProduct& p) {
  constexpr int64_t kShallow = 64, kNarrow = 4 * kPanelColumns, kDeepest = 256;
  const bool has_awkward_end = p.columns % kLanes != 0 || (ends_in_three(p) && p.columns < kNarrow);
  return p.depth > 0 && (p.depth < kShallow || (has_awkward_end && p.depth <= kDeepest));
}

/// The walks of a lookahead, which tiles take a few at a time.
struct Walks {
  const uintptr_t *next = nullptr, *end = nullptr;
  int64_t for_each_tile = 0;

  HWY_INLINE void take(const BlockProduct& p) {
    for (int64_t count = 0; count < for_each_tile && next != end; ++count, ++next)
      for (int64_t line = 0; line < p.depth / Lookahead::kDepthPerPrefetch; ++line)
        __builtin_prefetch(reinterpret_cast<const void*>(*next + line * p.lookahead->step_bytes), 0, 2);
  }
};

inline HWY_NOINLINE void store_ragged(const float* sums, int rows, float* c, const int64_t* c_rows, int64_t lanes) {
  for (int row = 0; row < rows; ++row) store(load(sums + row * kLanes), c + c_rows[row], lanes);
}

/// Only the last vector may be ragged. Rows may repeat, since all of the addend is read before any of C is written.
template <int Rows, int Vectors>
HWY_INLINE void multiply_tile(const BlockProduct& p, const float* const (&a)[Rows], const int64_t* c_rows,
                              int64_t column, const float* b) {
  constexpr int kLast = Vectors - 1;
  const int64_t last_lanes = p.columns - column - kLast * kLanes;
  const auto load_at = [&](const float* from, int vector) COTAN_INLINE {
    return vector == kLast && last_lanes < kLanes ? load(from + kLast * kLanes, last_lanes)
                                                  : load(from + vector * kLanes);
  };
  tiles::Tile<Rows, Vectors> tile;
  tile.for_each([&](Floats& sum, int row, int j) COTAN_INLINE {
    sum = row > 0 ? tile.sums[0][j / kLanes] : p.bias ? load_at(p.bias + column, j / kLanes) : zeros();
  });
  const int64_t step = p.b_depth_stride, next_panel = p.b_panel_stride;
  const int64_t *offset = p.a_depth, *const end = offset + p.depth;
  do {
    Floats right[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      if constexpr (tiles::kPanelLead > 0) __builtin_prefetch(b + tiles::kPanelLead + vector * kLanes);
      right[vector] = load(vector < kPanelVectors ? b + vector * kLanes : b + next_panel);
    }
    tile.add_outer_product(a, *offset, right);
    b += step;
  } while (++offset != end);

  if (p.addend)
    tile.for_each([&, addend = p.addend + column](Floats& sum, int row, int j)
                      COTAN_INLINE { sum += load_at(addend + c_rows[row], j / kLanes); });
  const Floats low = splat(p.low), high = splat(p.high);
  tile.for_each([&](Floats& sum, int, int) COTAN_INLINE { sum = at_most(at_least(sum, low), high); });
  float* c = p.c + column;
  keep_in_register(c);
  const auto store_vectors = [&](int vectors) COTAN_INLINE {
    float* start = nullptr;
    tile.for_each([&](Floats sum, int row, int j) COTAN_INLINE {
      if (j == 0) start = c + c_rows[row];
      if (j < vectors * kLanes) store(sum, start + j);
    });
  };
  if (last_lanes >= kLanes) [[likely]]
    return store_vectors(Vectors);
  store_vectors(kLast);
  float spilled[Rows][kLanes];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) store(tile.sums[row][kLast], spilled[row]);
  store_ragged(spilled[0], Rows, c + kLast * kLanes, c_rows, last_lanes);
}

/// Covers the columns from `column` to `end` with tiles that are `Vectors` wide, and what is left with a narrower one.
/// `later_rows`, if any, are those of C whose lines should be asked for.
template <int Rows, int Vectors>
HWY_NOINLINE void multiply_strip(const BlockProduct& p, const int64_t* a_rows, const int64_t* c_rows,
                                 const int64_t* later_rows, int64_t column, int64_t end, Walks& walks) {
  const float* a[Rows];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) keep_in_register(a[row] = p.a + a_rows[row]);
  const float* b = p.b + static_cast<uint64_t>(column) / kPanelColumns * p.b_panel_stride;
  for (; end - column > (Vectors - 1) * kLanes; column += Vectors * kLanes, b += p.b_panel_stride) {
    if (walks.next != walks.end) walks.take(p);
    if (later_rows) {
      const float* const wanted = (p.addend ? p.addend : p.c) + column;
      COTAN_UNROLL
      for (int row = 0; row < Rows; ++row) __builtin_prefetch(wanted + later_rows[row], 0, 2);
    }
    multiply_tile<Rows, Vectors>(p, a, c_rows, column, b);
  }
  if constexpr (Vectors > 1 && Vectors <= kPanelVectors)
    if (column < end) multiply_strip<Rows, Vectors - 1>(p, a_rows, c_rows, later_rows, column, end, walks);
}

/// Runs `Rows` rows from `first` on. If fewer are left, it repeats the last.
template <int Rows, int Vectors>
HWY_INLINE void multiply_rows(const BlockProduct& p, int64_t first, int64_t column, int64_t end, Walks& walks) {
  const int64_t left = p.rows - first;
  // A caller with no lookahead has its operands in cache.
  const int64_t* const later_rows = p.lookahead && left >= 3 * Rows ? p.c_rows + first + 2 * Rows : nullptr;
  if (left >= Rows)
    return multiply_strip<Rows, Vectors>(p, p.a_rows + first, p.c_rows + first, later_rows, column, end, walks);
  int64_t a_rows[Rows], c_rows[Rows];
  for (int row = 0; row < Rows; ++row) {
    const int64_t at = std::min(first + row, p.rows - 1);
    a_rows[row] = p.a_rows[at], c_rows[row] = p.c_rows[at];
  }
  multiply_strip<Rows, Vectors>(p, a_rows, c_rows, nullptr, column, end, walks);
}

inline void multiply(const BlockProduct& p) {
  Walks walks;
  if (const Lookahead* ahead = p.lookahead; ahead && ahead->walks > 0) {
    const bool has_many = ahead->walks > ceil_div(p.rows, kStripRows) * ceil_div(p.columns, kPanelColumns);
    walks = {.next = ahead->starts, .end = ahead->starts + ahead->walks, .for_each_tile = has_many ? 2 : 1};
  }
  const int64_t usual = ends_in_three(p) ? round_up(p.columns, kLanes) - 3 * kLanes : p.columns;
  for (int64_t first = 0; first < p.rows && usual > 0;) {
    const int64_t left = p.rows - first;
    if (left <= kShortRows || (left > kStripRows && left <= 2 * kShortRows)) {
      multiply_rows<kShortRows, kPanelVectors>(p, first, 0, usual, walks);
      first += kShortRows;
    } else {
      multiply_rows<kStripRows, kPanelVectors>(p, first, 0, usual, walks);
      first += kStripRows;
    }
  }
  if constexpr (kPanelVectors == 2)
    for (int64_t first = 0; first < p.rows && usual < p.columns; first += kShortRows)
      multiply_rows<kShortRows, 3>(p, first, usual, p.columns, walks);
}

}  // namespace cotan::cpu::HWY_NAMESPACE::lean
HWY_AFTER_NAMESPACE();

#endif

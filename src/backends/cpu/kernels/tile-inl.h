// The register tile of a block product. Included once per target.
#if defined(COTAN_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_TILE_INL_H
#undef COTAN_TILE_INL_H
#else
#define COTAN_TILE_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/microkernel.h"
#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE::tiles {

inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
inline constexpr int kUnroll = Lookahead::kDepthPerPrefetch;
// With vectors as wide as a cache line, B is read faster than the hardware prefetches it. We ask this far ahead.
inline constexpr int64_t kPanelLead = kLanes * sizeof(float) == kCacheLineBytes ? 8 * kPanelColumns : 0;

/// The part of a block product that one strip of rows does.
struct Strip {
  const int64_t *a_rows, *c_rows;
  int64_t later_rows;  // in the strips after this one
  const uintptr_t *walks, *walks_end;
  int64_t walks_per_tile, walk_step;
};

/// Finishes a tile whose last vector is not full, from sums in memory that still lack the bias.
inline HWY_NOINLINE void finish_ragged(const BlockProduct& p, const Strip& strip, int rows, int64_t column,
                                       const float* sums) {
  for (int row = 0; row < rows; ++row) {
    const int64_t at = strip.c_rows[row] + column;
    for_each_vector(p.columns - column, [&](int64_t j, auto lanes) HWY_ATTR {
      Floats sum = load(sums + row * kPanelColumns + j);
      if (p.bias) sum += load(p.bias + column + j, lanes);
      if (p.addend) sum += load(p.addend + at + j, lanes);
      store(at_most(at_least(sum, splat(p.low)), splat(p.high)), p.c + at + j, lanes);
    });
  }
}

/// Rows by Vectors sums, which stay in registers.
template <int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors];

  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) body(sums[row][vector], row, vector * kLanes);
    }
  }

  /// A ragged tile gets its bias when it is finished.
  HWY_INLINE void start(const BlockProduct& p, int64_t column) {
    if (p.bias && column + Vectors * kLanes <= p.columns)
      for_each([bias = p.bias + column](Floats& sum, int, int j) COTAN_INLINE { sum = load(bias + j); });
    else
      for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
  }

  HWY_INLINE void add_outer_product(const float* const* a, int64_t offset, const float* b) {
    Floats right[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(b + vector * kLanes);
    add_outer_product(a, offset, right);
  }

  HWY_INLINE void add_outer_product(const float* const* a, int64_t offset, const Floats (&right)[Vectors]) {
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats left = splat(a[row][offset]);
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        accumulate(sums[row][vector], left, right[vector]);
      }
    }
  }

  /// Adds all of the depth, for one panel. Meanwhile it takes the next walks, and fetches two rows of the next strip.
  HWY_INLINE void add_products(const BlockProduct& p, Strip& strip, const float* (&a)[Rows], int64_t panel) {
    const float* b = p.b + panel * p.b_panel_stride;
    uintptr_t walk = reinterpret_cast<uintptr_t>(b), walk_step = 0, other_walk = 0;
    if (strip.walks != strip.walks_end) {
      const int64_t count = std::min<int64_t>(strip.walks_per_tile, strip.walks_end - strip.walks);
      walk = strip.walks[0], other_walk = strip.walks[count - 1] - walk, walk_step = strip.walk_step;
      strip.walks += count;
    }
    const auto add_steps = [&](const auto& offset_of) COTAN_INLINE {
      __builtin_prefetch(reinterpret_cast<const void*>(walk), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(walk + other_walk), 0, 2);
      walk += walk_step;
      COTAN_UNROLL
      for (int step = 0; step < kUnroll; ++step, b += kPanelColumns) {
        if constexpr (kPanelLead > 0) {
          COTAN_UNROLL
          for (int vector = 0; vector < Vectors; ++vector) __builtin_prefetch(b + kPanelLead + vector * kLanes);
        }
        add_outer_product(a, offset_of(step), b);
      }
    };
    const auto advance = [&](int64_t distance) COTAN_INLINE {
      COTAN_UNROLL
      for (const float*& row : a) keep_in_register(row += distance);
    };
    const int64_t unrolled = p.b_depth_stride == kPanelColumns ? p.depth & -kUnroll : 0;
    const int64_t* offset = p.a_depth;
    if (Rows >= 5 && Vectors == kPanelVectors && p.a_is_contiguous) {
      const int64_t ahead =
          2 * panel + 1 < std::min(strip.later_rows, kStripRows) ? strip.a_rows[Rows + 2 * panel] - strip.a_rows[0] : 0;
      const float* const end = b + unrolled * kPanelColumns;
      while (b != end) {
        __builtin_prefetch(a[0] + ahead);
        __builtin_prefetch(a[1] + ahead);
        add_steps([](int step) { return step; });
        advance(kUnroll);
      }
      advance(-unrolled);
      offset += unrolled;
    } else {
      for (const int64_t* end = offset + unrolled; offset != end; offset += kUnroll)
        add_steps([&](int step) { return offset[step]; });
    }
    const int64_t b_step = p.b_depth_stride;
    for (const int64_t* end = p.a_depth + p.depth; offset != end; ++offset, b += b_step)
      add_outer_product(a, *offset, b);
  }

  HWY_INLINE void finish(const BlockProduct& p, const Strip& strip, int64_t column, bool clamps) {
    if (column + Vectors * kLanes > p.columns) [[unlikely]] {
      float spilled[Rows][kPanelColumns];
      for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, &spilled[row][j]); });
      return finish_ragged(p, strip, Rows, column, spilled[0]);
    }
    const int64_t* const rows = strip.c_rows;
    const auto at_column = [&](auto* start) COTAN_INLINE { return keep_in_register(start += column), start; };
    if (p.addend)
      for_each([&, addend = at_column(p.addend)](Floats& sum, int row, int j)
                   COTAN_INLINE { sum += load(addend + rows[row] + j); });
    if (clamps)
      for_each([&](Floats& sum, int, int) COTAN_INLINE { sum = at_most(at_least(sum, splat(p.low)), splat(p.high)); });
    float *const c = at_column(p.c), *row_start = nullptr;
    for_each([&](Floats sum, int row, int j) COTAN_INLINE {
      if (j == 0) row_start = c + rows[row];
      store(sum, row_start + j);
    });
  }
};

}  // namespace cotan::cpu::HWY_NAMESPACE::tiles
HWY_AFTER_NAMESPACE();

#endif

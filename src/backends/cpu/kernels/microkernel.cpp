// The register tile, and the copies that feed it.
#include "backends/cpu/kernels/microkernel.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kRegisters / 8;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
constexpr int kUnroll = Lookahead::kDepthPerPrefetch;
// With vectors as wide as a cache line, B is read faster than the hardware prefetches it. We ask this far ahead.
constexpr int64_t kPanelLead = kLanes * sizeof(float) == kCacheLineBytes ? 8 * kPanelColumns : 0;
// A tile this shallow is done before its lines of C can come from memory, so they are asked for two strips earlier.
constexpr int64_t kShallowDepth = 64;

/// The part of a block product that one strip of rows does.
struct Strip {
  const int64_t *a_rows, *c_rows;
  int64_t later_rows;  // in the strips after this one
  const uintptr_t *walks, *walks_end;
  int64_t walks_per_tile, walk_step;
};

/// Finishes a tile whose last vector is not full, from sums in memory that still lack the bias.
HWY_NOINLINE void finish_ragged(const BlockProduct& p, const Strip& strip, int rows, int64_t column,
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

  HWY_INLINE void add_outer_product(const float* const* a, int64_t offset, const float* b) {
    Floats right[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(b + vector * kLanes);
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

/// Covers the columns from `column` on with tiles that are `Vectors` wide, and what is left with a narrower one.
template <int Rows, int Vectors = kPanelVectors>
HWY_NOINLINE void multiply_strip(const BlockProduct& p, Strip& strip, int64_t column) {
  const bool clamps = p.low != -kInfinity || p.high != kInfinity;
  const float* a[Rows];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) keep_in_register(a[row] = p.a + strip.a_rows[row]);
  for (; p.columns - column > (Vectors - 1) * kLanes; column += kPanelColumns) {
    const float* wanted = (p.addend ? p.addend : p.c) + column;
    keep_in_register(wanted);
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) __builtin_prefetch(wanted + strip.c_rows[row]);
    if (p.depth <= kShallowDepth && strip.later_rows >= 2 * Rows) {
      COTAN_UNROLL
      for (int row = 0; row < Rows; ++row) __builtin_prefetch(wanted + strip.c_rows[2 * Rows + row], 0, 2);
    }
    Tile<Rows, Vectors> tile;
    if (p.bias && column + Vectors * kLanes <= p.columns)
      tile.for_each([bias = p.bias + column](Floats& sum, int, int j) COTAN_INLINE { sum = load(bias + j); });
    else
      tile.for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
    tile.add_products(p, strip, a, static_cast<uint64_t>(column) / kPanelColumns);
    tile.finish(p, strip, column, clamps);
  }
  if constexpr (Vectors > 1)
    if (column < p.columns) multiply_strip<Rows, Vectors - 1>(p, strip, column);
}

void multiply(const BlockProduct& p) {
  constexpr decltype(&multiply_strip<1>) kByRows[kStripRows] = {
      multiply_strip<1>, multiply_strip<2>, multiply_strip<3>, multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};
  Strip strip{p.a_rows, p.c_rows};
  if (const Lookahead* ahead = p.lookahead) {
    strip.walks = ahead->starts, strip.walks_end = ahead->starts + ahead->walks, strip.walk_step = ahead->step_bytes;
    strip.walks_per_tile = ahead->walks > ceil_div(p.rows, kStripRows) * ceil_div(p.columns, kPanelColumns) ? 2 : 1;
  }
  for (int64_t left = p.rows; left > 0;) {
    // Fewer than four rows cannot hide the latency of a multiply-add, so the last strips share what is left evenly.
    const int64_t rows = left > 3 * kStripRows ? kStripRows : ceil_div(left, ceil_div(left, kStripRows));
    strip.later_rows = left - rows;
    kByRows[rows - 1](p, strip, 0);
    strip.a_rows += rows;
    strip.c_rows += rows;
    left -= rows;
  }
}

/// Fills each 128-bit block of a vector from its own address.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const float* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, from + hn::MaxLanes(half) / 4 * stride, stride),
                       load_blocks(half, from, stride));
  }
}

/// Transposes kLanes rows of four floats into four rows of kLanes.
HWY_INLINE void transpose_four(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Floats rows[4];
  COTAN_UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = load_blocks(kFloats, from + i * from_stride, 4 * from_stride);
  const Floats even_low = hn::InterleaveLower(kFloats, rows[0], rows[2]);
  const Floats odd_low = hn::InterleaveLower(kFloats, rows[1], rows[3]);
  const Floats even_high = hn::InterleaveUpper(kFloats, rows[0], rows[2]);
  const Floats odd_high = hn::InterleaveUpper(kFloats, rows[1], rows[3]);
  store(hn::InterleaveLower(kFloats, even_low, odd_low), to);
  store(hn::InterleaveUpper(kFloats, even_low, odd_low), to + to_stride);
  store(hn::InterleaveLower(kFloats, even_high, odd_high), to + 2 * to_stride);
  store(hn::InterleaveUpper(kFloats, even_high, odd_high), to + 3 * to_stride);
}

void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  if (rows < kLanes || columns < 4) {
    for (int64_t j = 0; j < columns; ++j)
      for (int64_t i = 0; i < rows; ++i) to[j * to_stride + i] = from[i * from_stride + j];
    return;
  }
  // A cache line's worth of columns at a time. The last step along each axis overlaps the one before it.
  constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
  for (int64_t first = 0; first < columns; first += kLineFloats) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t column = first; column < std::min(columns, first + kLineFloats); column += 4) {
        const int64_t i = std::min(row, rows - kLanes), j = std::min(column, columns - 4);
        transpose_four(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
      }
    }
  }
}

void pack_contiguous_rows(const PackSource& source, float* panels, int64_t panel_stride) {
  const auto [data, offsets, depth, columns, column_stride] = source;
  // Several rows at a time: their cache misses overlap, and each panel gets a run of lines and not one, which would
  // share a cache set with the other panels'.
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t last = std::min(depth, first + kRowsAtOnce);
    float* panel = panels;
    int64_t column = 0;
    for (; column + kPanelColumns <= columns; column += kPanelColumns, panel += panel_stride) {
      for (int64_t k = first; k < last; ++k) {
        const float* row = data + offsets[k] + column;
        __builtin_prefetch(data + offsets[std::min(k + kRowsAtOnce, depth - 1)] + column);
        COTAN_UNROLL
        for (int j = 0; j < kPanelColumns; j += kLanes) store(load(row + j), panel + k * kPanelColumns + j);
      }
    }
    for (int64_t j = 0; column + j < columns; j += kLanes)
      for (int64_t k = first; k < last; ++k)
        store(load(data + offsets[k] + column + j, std::min(kLanes, columns - column - j)),
              panel + k * kPanelColumns + j);
  }
}

void pack(const PackSource& source, float* panels, int64_t panel_stride) {
  const auto [data, offsets, depth, columns, stride] = source;
  if (stride == 1) return pack_contiguous_rows(source, panels, panel_stride);
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t lanes = std::min(kLanes, columns - column);
    const float* from = data + column * stride;
    float* to = panels + column / kPanelColumns * panel_stride + column % kPanelColumns;
    for (int64_t k = 0; k < depth;) {
      const int64_t* at = offsets + k;
      if (lanes == kLanes && k + 4 <= depth && at[1] == at[0] + 1 && at[2] == at[0] + 2 && at[3] == at[0] + 3) {
        transpose_four(from + *at, stride, to + k * kPanelColumns, kPanelColumns);
        k += 4;
      } else {
        const float* row = from + *at;
        COTAN_UNROLL
        for (int j = 0; j < kLanes; ++j) to[k * kPanelColumns + j] = j < lanes ? row[j * stride] : 0;
        k += 1;
      }
    }
  }
}

const Microkernels& table() {
  static constexpr Microkernels kTable{kLanes, kPanelColumns, multiply, pack, transpose};
  return kTable;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void Lookahead::cover(const float* first, int64_t runs, int64_t run_stride, int64_t run_floats, int64_t depth) {
  constexpr auto kFloatBytes = static_cast<int64_t>(sizeof(float)), kLineBytes = static_cast<int64_t>(kCacheLineBytes);
  const int64_t length = depth / kDepthPerPrefetch, run_bytes = run_floats * kFloatBytes;
  walks = 0;
  if (length == 0 || run_floats <= 0) return;
  const int64_t lines = ceil_div(run_bytes, kLineBytes), along = ceil_div(lines, length),
                across = ceil_div(runs, length);
  const auto add = [&](int64_t run, int64_t byte) {
    if (walks < kMostWalks)
      starts[walks++] = reinterpret_cast<uintptr_t>(first) + run * run_stride * kFloatBytes + byte;
  };
  if (runs * along <= lines * across) {
    step_bytes = ceil_div(run_bytes, along * length);
    for (int64_t run = 0; run < runs; ++run)
      for (int64_t piece = 0; piece < along; ++piece) add(run, piece * length * step_bytes);
  } else {
    step_bytes = run_stride * kFloatBytes;
    for (int64_t piece = 0; piece < across; ++piece)
      for (int64_t line = 0; line < lines; ++line) add(piece * length, line * kLineBytes);
  }
}

const Microkernels& microkernels(Isa isa) { return COTAN_DISPATCH(isa, table)(); }

}  // namespace cotan::cpu
#endif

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
constexpr int kUnroll = 4;  // steps of depth between two prefetches

/// The part of a block product that one strip of rows does.
struct Strip {
  const int64_t *a_rows, *c_rows;
  uintptr_t upcoming;     // an address, which may lie past the end of B
  int64_t upcoming_step;  // in bytes
};

/// Finishes a tile whose last vector is not full, from the sums in memory.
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
    COTAN_UNROLL for (int row = 0; row < Rows; ++row) {
      COTAN_UNROLL for (int vector = 0; vector < Vectors; ++vector) body(sums[row][vector], row, vector * kLanes);
    }
  }

  HWY_INLINE void add_outer_product(const float* const* a, int64_t offset, const float* b) {
    Floats right[Vectors];
    COTAN_UNROLL for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(b + vector * kLanes);
    COTAN_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats left = splat(a[row][offset]);
      COTAN_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] = hn::MulAdd(left, right[vector], sums[row][vector]);
        pin(sums[row][vector]);
      }
    }
  }

  HWY_INLINE void finish(const BlockProduct& p, const Strip& strip, int64_t column) {
    if (column + Vectors * kLanes > p.columns) [[unlikely]] {
      float spilled[Rows][kPanelColumns];
      for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, &spilled[row][j]); });
      return finish_ragged(p, strip, Rows, column, spilled[0]);
    }
    if (const float* bias = p.bias)
      for_each([&](Floats& sum, int, int j) COTAN_INLINE { sum += load(bias + column + j); });
    if (const float* addend = p.addend)
      for_each([&](Floats& sum, int row, int j) COTAN_INLINE { sum += load(addend + column + strip.c_rows[row] + j); });
    if (p.low != -kInfinity || p.high != kInfinity)
      for_each([&](Floats& sum, int, int) COTAN_INLINE { sum = at_most(at_least(sum, splat(p.low)), splat(p.high)); });
    float* c[Rows];
    COTAN_UNROLL for (int row = 0; row < Rows; ++row) c[row] = p.c + column + strip.c_rows[row];
    for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, c[row] + j); });
  }
};

template <int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const BlockProduct& p, const Strip& strip, int64_t panel) {
  Tile<Rows, Vectors> tile;
  tile.for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
  const float* a[Rows];
  const float* const wanted = (p.addend ? p.addend : p.c) + panel * kPanelColumns;
  COTAN_UNROLL for (int row = 0; row < Rows; ++row) {
    a[row] = p.a + strip.a_rows[row];
    keep_in_register(a[row]);
    __builtin_prefetch(wanted + strip.c_rows[row]);
  }
  const float* b = p.b + panel * p.b_panel_stride;
  const int64_t b_step = p.b_depth_stride, upcoming_step = strip.upcoming_step;
  uintptr_t upcoming = strip.upcoming + panel * p.b_panel_stride * sizeof(float);
  const int64_t* offset = p.a_depth;
  for (const int64_t* end = offset + (p.depth & -kUnroll); offset != end; offset += kUnroll) {
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming), 0, 2);
    upcoming += upcoming_step;
    COTAN_UNROLL for (int step = 0; step < kUnroll; ++step) {
      tile.add_outer_product(a, offset[step], b);
      b += b_step;
      keep_in_register(b);
    }
  }
  for (const int64_t* end = p.a_depth + p.depth; offset != end; ++offset, b += b_step)
    tile.add_outer_product(a, *offset, b);
  tile.finish(p, strip, panel * kPanelColumns);
}

/// Covers the columns from `panel` on with tiles that are `Vectors` wide, and what is left with a narrower one.
template <int Rows, int Vectors = kPanelVectors>
void multiply_strip(const BlockProduct& p, const Strip& strip, int64_t panel) {
  for (; p.columns - panel * kPanelColumns > (Vectors - 1) * kLanes; ++panel)
    multiply_tile<Rows, Vectors>(p, strip, panel);
  if constexpr (Vectors > 1) multiply_strip<Rows, Vectors - 1>(p, strip, panel);
}

void multiply(const BlockProduct& p) {
  constexpr decltype(&multiply_strip<1>) kByRows[kStripRows] = {
      multiply_strip<1>, multiply_strip<2>, multiply_strip<3>, multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};
  const int64_t strips = ceil_div(p.rows, kStripRows), steps = p.depth / kUnroll;
  Strip strip{p.a_rows, p.c_rows, reinterpret_cast<uintptr_t>(p.upcoming ? p.upcoming : p.b), 0};
  if (p.upcoming && strips * steps > 0)
    strip.upcoming_step =
        std::min<int64_t>(kCacheLineBytes, ceil_div(p.upcoming_floats * sizeof(float), strips * steps));
  for (int64_t left = p.rows; left > 0;) {
    // Fewer than four rows cannot hide the latency of a multiply-add, so the last strips share what is left evenly.
    const int64_t rows = left > 3 * kStripRows ? kStripRows : ceil_div(left, ceil_div(left, kStripRows));
    kByRows[rows - 1](p, strip, 0);
    strip.a_rows += rows;
    strip.c_rows += rows;
    strip.upcoming += steps * strip.upcoming_step;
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
  COTAN_UNROLL for (int i = 0; i < 4; ++i) rows[i] = load_blocks(kFloats, from + i * from_stride, 4 * from_stride);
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
        COTAN_UNROLL for (int j = 0; j < kPanelColumns; j += kLanes)
            store(load(row + j), panel + k * kPanelColumns + j);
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
        COTAN_UNROLL for (int j = 0; j < kLanes; ++j) to[k * kPanelColumns + j] = j < lanes ? row[j * stride] : 0;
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

const Microkernels& microkernels(Isa isa) { return COTAN_DISPATCH(isa, table)(); }

}  // namespace cotan::cpu
#endif

// Covers a block product with register tiles, and makes the copies that feed it.
#include "backends/cpu/kernels/microkernel.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/lean_tile-inl.h"
#include "backends/cpu/kernels/tile-inl.h"
#include "backends/cpu/kernels/transposing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace tiles;

// A tile this shallow is done before its lines of C can come from memory, so they are asked for two strips earlier.
constexpr int64_t kShallowDepth = 64;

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
    tile.start(p, column);
    tile.add_products(p, strip, a, static_cast<uint64_t>(column) / kPanelColumns);
    tile.finish(p, strip, column, clamps);
  }
  if constexpr (Vectors > 1)
    if (column < p.columns) multiply_strip<Rows, Vectors - 1>(p, strip, column);
}

void multiply(const BlockProduct& p) {
  if (lean::suits(p)) return lean::multiply(p);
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

/// Transposes kLanes rows of four floats into four rows of kLanes.
HWY_INLINE void transpose_four(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for_four_columns(from, from_stride, [&](int j, Floats column) COTAN_INLINE { store(column, to + j * to_stride); });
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

void Lookahead::cover_bytes(const void* first, int64_t runs, int64_t run_stride, int64_t run_bytes, int64_t depth) {
  constexpr auto kLineBytes = static_cast<int64_t>(kCacheLineBytes);
  const int64_t length = depth / kDepthPerPrefetch;
  walks = 0;
  if (length == 0 || run_bytes <= 0) return;
  const int64_t lines = ceil_div(run_bytes, kLineBytes), along = ceil_div(lines, length),
                across = ceil_div(runs, length);
  const auto add = [&](int64_t run, int64_t byte) {
    if (walks < kMostWalks) starts[walks++] = reinterpret_cast<uintptr_t>(first) + run * run_stride + byte;
  };
  if (runs * along <= lines * across) {
    step_bytes = ceil_div(run_bytes, along * length);
    for (int64_t run = 0; run < runs; ++run)
      for (int64_t piece = 0; piece < along; ++piece) add(run, piece * length * step_bytes);
  } else {
    step_bytes = run_stride;
    for (int64_t piece = 0; piece < across; ++piece)
      for (int64_t line = 0; line < lines; ++line) add(piece * length, line * kLineBytes);
  }
}

const Microkernels& microkernels(Isa isa) { return COTAN_DISPATCH(isa, table)(); }

}  // namespace cotan::cpu
#endif

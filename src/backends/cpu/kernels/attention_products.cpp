// Covers a small product with the usual register tiles.
#include "backends/cpu/kernels/attention_products.h"

#include "backends/cpu/kernels/dispatch.h"
#include "ir/ceil_div.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention_products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using tiles::kPanelColumns;
using tiles::kPanelVectors;

constexpr int kUnroll = 4;  // twice as many gain nothing

HWY_NOINLINE void finish_ragged(const SmallProduct& p, const float* sums, int rows, int64_t columns, float* c) {
  for (int row = 0; row < rows; ++row, sums += kPanelColumns, c += p.c.row_stride) {
    for_each_vector(columns, [&](int64_t j, auto lanes) COTAN_INLINE {
      store(p.adds ? load(sums + j) + load(c + j, lanes) : load(sums + j), c + j, lanes);
    });
  }
}

template <bool kIsTransposed, int Rows, int Vectors>
HWY_INLINE void add_products(tiles::Tile<Rows, Vectors>& tile, const SmallProduct& p, const float* a, const float* b) {
  const int64_t row_stride = kIsTransposed ? 1 : p.a.row_stride, step = kIsTransposed ? p.a.column_stride : 1;
  const float* lower = a + 3 * row_stride;  // from two rows, an address reaches six
  const auto add_steps = [&](int steps) COTAN_INLINE {
    keep_in_register(a), keep_in_register(lower);
    const float* rows[Rows];
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row)
      rows[row] = kIsTransposed || row < 3 ? a + row * row_stride : lower + (row - 3) * row_stride;
    COTAN_UNROLL
    for (int index = 0; index < steps; ++index, b += kPanelColumns) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors && tiles::kPanelLead > 0; ++vector)
        __builtin_prefetch(b + tiles::kPanelLead + vector * kLanes);
      tile.add_outer_product(rows, index * step, b);
    }
    a += steps * step;
    if constexpr (!kIsTransposed) lower += steps;
  };
  const float *const unrolled = b + (p.depth & -kUnroll) * kPanelColumns, *const end = b + p.depth * kPanelColumns;
  while (b != unrolled) add_steps(kUnroll);
  while (b != end) add_steps(1);
}

/// Covers the columns from `column` on with tiles that are `Vectors` wide, and what is left with a narrower one.
template <bool kIsTransposed, int Rows, int Vectors = kPanelVectors>
HWY_NOINLINE void multiply_strip(const SmallProduct& p, int64_t first_row, int64_t column) {
  const float* const a = p.a.from_row(first_row).data;
  const float* b = p.b + static_cast<uint64_t>(column) / kPanelColumns * p.b_panel_stride;
  const int64_t pitch = p.c.row_stride;
  for (; p.columns - column > (Vectors - 1) * kLanes; column += kPanelColumns, b += p.b_panel_stride) {
    float* const c = p.c.from_row(first_row).data + column;
    tiles::Tile<Rows, Vectors> tile;
    tile.for_each([&](Floats& sum, int row, int j) COTAN_INLINE {
      sum = zeros();
      if (j == 0) __builtin_prefetch(c + row * pitch);
    });
    add_products<kIsTransposed>(tile, p, a, b);
    if (p.columns - column < Vectors * kLanes) [[unlikely]] {
      float spilled[Rows][kPanelColumns];
      tile.for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, &spilled[row][j]); });
      return finish_ragged(p, spilled[0], Rows, p.columns - column, c);
    }
    if (p.adds) tile.for_each([&](Floats& sum, int row, int j) COTAN_INLINE { sum += load(c + row * pitch + j); });
    tile.for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, c + row * pitch + j); });
  }
  if constexpr (Vectors > 1)
    if (column < p.columns) multiply_strip<kIsTransposed, Rows, Vectors - 1>(p, first_row, column);
}

template <bool kIsTransposed>
void multiply_strips(const SmallProduct& p) {
  constexpr decltype(&multiply_strip<false, 1>) kByRows[kStripRows] = {
      multiply_strip<kIsTransposed, 1>, multiply_strip<kIsTransposed, 2>, multiply_strip<kIsTransposed, 3>,
      multiply_strip<kIsTransposed, 4>, multiply_strip<kIsTransposed, 5>, multiply_strip<kIsTransposed, 6>};
  const int64_t fetched_by_each = ceil_div(p.expected.rows, ceil_div(p.rows, kStripRows));
  for (int64_t first = 0, fetched = 0; first < p.rows;) {
    for (const int64_t end = std::min(p.expected.rows, fetched + fetched_by_each); fetched < end; ++fetched)
      prefetch_row(p.expected.matrix, fetched, p.expected.columns);
    // Fewer than four rows cannot hide the latency of a multiply-add, so the last two strips share what is left.
    const int64_t left = p.rows - first;
    const int64_t rows = left >= 2 * kStripRows ? kStripRows : left > kStripRows ? ceil_div(left, 2) : left;
    kByRows[rows - 1](p, first, 0);
    first += rows;
  }
}

void multiply_small(const SmallProduct& p) {
  p.a.column_stride == 1 ? multiply_strips<false>(p) : multiply_strips<true>(p);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

SmallProductKernel small_product_kernel(Isa isa) { return COTAN_DISPATCH(isa, multiply_small); }

}  // namespace cotan::cpu
#endif

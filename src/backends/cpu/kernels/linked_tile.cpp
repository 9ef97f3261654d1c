// The loops of a linked tile, for each number of rows.
#include "backends/cpu/kernels/linked_tile.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "ir/ceil_div.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/linked_tile.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// Sixteen registers of four lanes take a tile in two halves.
constexpr int kVectors = std::min<int>(kLinkedColumns / kLanes, tiles::kPanelVectors);

template <int Rows>
HWY_INLINE void multiply_tile(const LinkedTiles& p, std::span<const Link> links, int64_t column, float* c,
                              Fetcher& fetcher) {
  const float* a[Rows];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) keep_in_register(a[row] = p.a + p.a_rows[row]);
  tiles::Tile<Rows, kVectors> tile;
  tile.for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
  const int64_t a_step = p.a_step, b_step = p.b_step;
  for (const Link& link : links) {
    fetcher.fetch_share();
    const float* b = p.b + link.b + column;
    int64_t offset = link.a;
    const float* const end = b + p.depth * b_step;
    do {
      tile.add_outer_product(a, offset, b);
      offset += a_step;
    } while ((b += b_step) != end);
  }
  const int64_t stride = p.c_row_stride;
  if (p.adds) tile.for_each([&](Floats& sum, int row, int j) COTAN_INLINE { sum += load(c + row * stride + j); });
  tile.for_each([&](Floats sum, int row, int j) COTAN_INLINE { store(sum, c + row * stride + j); });
}

template <int Rows>
void multiply_rows(const LinkedTiles& p, Fetcher& fetcher) {
  const Link* links = p.links;
  float* c = p.c;
  for (const int64_t count : p.link_counts) {
    for (int64_t column = 0; column < kLinkedColumns; column += kVectors * kLanes)
      multiply_tile<Rows>(p, {links, links + count}, column, c + column, fetcher);
    links += count, c += p.c_tile_stride;
  }
}

void multiply_linked(const LinkedTiles& p, Fetcher& fetcher) {
  static constexpr LinkedKernel kByRows[kStripRows] = {multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
                                                       multiply_rows<4>, multiply_rows<5>, multiply_rows<6>};
  kByRows[p.rows - 1](p, fetcher);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

Fetcher::Fetcher(const float* first, int64_t runs, int64_t run_stride, int64_t run_floats, int64_t shares)
    : run_(reinterpret_cast<uintptr_t>(first)),
      run_stride_(run_stride * sizeof(float)),
      runs_(runs),
      run_lines_(ceil_div(run_floats, kLinkedColumns) + 1),  // a run may start anywhere in a line
      share_(ceil_div(runs * run_lines_, shares)) {}

LinkedKernel linked_kernel(Isa isa) { return COTAN_DISPATCH(isa, multiply_linked); }

}  // namespace cotan::cpu
#endif

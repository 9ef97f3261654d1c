// The register tile, fed from 16-bit panels.
#include "backends/cpu/kernels/half_microkernel.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/half_microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/halves-inl.h"
#include "backends/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace tiles;

constexpr int64_t kLineHalves = kCacheLineBytes / sizeof(uint16_t);
// A lone strip asks for B this far ahead, in elements. That covers the latency of memory, and crosses into the next
// page, which the hardware's prefetcher does not.
constexpr int64_t kLead = 2048 / sizeof(uint16_t);
// Two multiply-adds start in each cycle and take four, so it takes this many sums to keep them going.
constexpr int kSumsInFlight = 8;

/// What a tile prefetches: from `first` on, `step` elements further for each cache line that it reads.
struct Ahead {
  const uint16_t* first;
  int64_t step = kLineHalves;
};

/// One strip times one panel. With `Keeps` it also writes the panel to `wide`.
template <DType Type, int Rows, bool Keeps>
HWY_NOINLINE void multiply_tile(const BlockProduct& p, const Strip& strip, int64_t column, const uint16_t* b,
                                Ahead ahead, float* wide) {
  // A short strip has too few sums, so consecutive steps of depth go to different tiles.
  constexpr int kTiles = std::max(1, kSumsInFlight / (Rows * kPanelVectors));
  Tile<Rows, kPanelVectors> tiles[kTiles];
  tiles[0].start(p, column);
  COTAN_UNROLL
  for (int other = 1; other < kTiles; ++other)
    tiles[other].for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
  const float* a[Rows];
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    keep_in_register(a[row] = p.a + strip.a_rows[row]);
    __builtin_prefetch((p.addend ? p.addend : p.c) + strip.c_rows[row] + column);
  }

  const auto add_step = [&](Tile<Rows, kPanelVectors>& tile, int64_t offset) COTAN_INLINE {
    Floats right[kPanelVectors];
    COTAN_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      right[vector] = load_halves<Type>(b + vector * kLanes);
      if constexpr (Keeps) store(right[vector], wide + vector * kLanes);
    }
    tile.add_outer_product(a, offset, right);
    b += kPanelColumns;
    if constexpr (Keeps) wide += kPanelColumns;
  };
  const auto add_steps = [&](const auto& offset_of) COTAN_INLINE {
    COTAN_UNROLL
    for (int line = 0; line < kUnroll * kPanelColumns; line += kLineHalves) {
      __builtin_prefetch(ahead.first, 0, 2);
      keep_in_register(ahead.first += ahead.step);
    }
    COTAN_UNROLL
    for (int step = 0; step < kUnroll; ++step) add_step(tiles[step % kTiles], offset_of(step));
  };
  const int64_t unrolled = p.depth & -kUnroll;
  if (p.a_is_contiguous) {
    for (int64_t left = unrolled; left > 0; left -= kUnroll) {
      add_steps([](int step) { return step; });
      COTAN_UNROLL
      for (const float*& row : a) keep_in_register(row += kUnroll);
    }
  } else {
    for (const int64_t *offset = p.a_depth, *const end = offset + unrolled; offset != end; offset += kUnroll)
      add_steps([&](int step) { return offset[step]; });
  }
  for (int64_t k = unrolled; k < p.depth; ++k) add_step(tiles[0], p.a_is_contiguous ? k - unrolled : p.a_depth[k]);

  COTAN_UNROLL
  for (int other = 1; other < kTiles; ++other)
    tiles[0].for_each([&](Floats& sum, int row, int j) COTAN_INLINE { sum += tiles[other].sums[row][j / kLanes]; });
  tiles[0].finish(p, strip, column, p.low != -kInfinity || p.high != kInfinity);
}

template <DType Type>
void multiply_few(const BlockProduct& p, HalfPanels b) {
  constexpr decltype(&multiply_tile<Type, 1, false>) kByRows[kStripRows] = {
      multiply_tile<Type, 1, false>, multiply_tile<Type, 2, false>, multiply_tile<Type, 3, false>,
      multiply_tile<Type, 4, false>, multiply_tile<Type, 5, false>, multiply_tile<Type, 6, false>};
  const int64_t strips = ceil_div(p.rows, kStripRows), step = ceil_div(kLineHalves, strips);
  int64_t starts[kFewRows / kStripRows + 1];
  for (int64_t strip = 0; strip <= strips; ++strip) starts[strip] = part_start(p.rows, strips, strip);
  const int64_t size = p.depth * kPanelColumns, share = size * step / kLineHalves;
  for (int64_t column = 0; column < p.columns; column += kPanelColumns, b.data += b.panel_stride) {
    // Several strips each fetch a share of the next panel, so that memory is busy all the while.
    const int64_t to_next = column + kPanelColumns < p.columns ? b.panel_stride : size;
    Ahead ahead{b.data + (strips == 1 ? kLead : to_next), step};
    for (int64_t strip = 0; strip < strips; ++strip, ahead.first += share) {
      const int64_t first = starts[strip], rows = starts[strip + 1] - first;
      kByRows[rows - 1](p, {p.a_rows + first, p.c_rows + first}, column, b.data, ahead, nullptr);
    }
  }
}

template <DType Type>
void multiply_and_widen(const BlockProduct& p, HalfPanels b, float* wide) {
  for (int64_t column = 0; column < p.columns; column += kPanelColumns, b.data += b.panel_stride)
    multiply_tile<Type, kStripRows, true>(p, {p.a_rows, p.c_rows}, column, b.data, {b.data + kLead},
                                          wide + column * p.depth);
}

constexpr int kSquare = 8;  // the halves in 128 bits
static_assert(kPanelColumns % kSquare == 0);

/// to[j * to_stride + i] = from[i * from_stride + j], in a square. Three perfect shuffles of its rows do that.
HWY_INLINE void transpose_square(const uint16_t* from, int64_t from_stride, uint16_t* to, int64_t to_stride) {
  using Row = hn::Vec<hn::FixedTag<uint16_t, kSquare>>;
  const hn::FixedTag<uint16_t, kSquare> tag;
  Row rows[4][kSquare];
  COTAN_UNROLL
  for (int i = 0; i < kSquare; ++i) rows[0][i] = hn::LoadU(tag, from + i * from_stride);
  COTAN_UNROLL
  for (int round = 0; round < 3; ++round) {
    COTAN_UNROLL
    for (int i = 0; i < kSquare / 2; ++i) {
      rows[round + 1][2 * i] = hn::InterleaveLower(tag, rows[round][i], rows[round][i + kSquare / 2]);
      rows[round + 1][2 * i + 1] = hn::InterleaveUpper(tag, rows[round][i], rows[round][i + kSquare / 2]);
    }
  }
  COTAN_UNROLL
  for (int i = 0; i < kSquare; ++i) hn::StoreU(rows[3][i], tag, to + i * to_stride);
}

void pack_contiguous_rows(const StridedMatrix<uint16_t>& source, uint16_t* panels, int64_t panel_stride) {
  const auto [data, offsets, depth, columns, column_stride] = source;
  constexpr int64_t kRowsAtOnce = 8;  // their cache misses overlap, and each panel gets a run of lines
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    uint16_t* panel = panels;
    for (int64_t column = 0; column < columns; column += kPanelColumns, panel += panel_stride) {
      for (int64_t k = first; k < std::min(depth, first + kRowsAtOnce); ++k) {
        const uint16_t* const row = data + offsets[k] + column;
        if (column + kPanelColumns <= columns)
          std::memcpy(panel + k * kPanelColumns, row, kPanelColumns * sizeof(uint16_t));
        else
          std::copy_n(row, columns - column, panel + k * kPanelColumns);
      }
    }
  }
}

void pack(const StridedMatrix<uint16_t>& source, uint16_t* panels, int64_t panel_stride) {
  const auto [data, offsets, depth, columns, stride] = source;
  if (columns % kPanelColumns != 0)
    std::fill_n(panels + columns / kPanelColumns * panel_stride, depth * kPanelColumns, 0);
  if (stride == 1) return pack_contiguous_rows(source, panels, panel_stride);
  const auto are_consecutive = [](const int64_t* at) {
    int64_t gaps = 0;
    for (int step = 1; step < kSquare; ++step) gaps |= at[step] - at[0] - step;
    return gaps == 0;
  };
  for (int64_t column = 0; column < columns; column += kSquare) {
    const int64_t count = std::min<int64_t>(kSquare, columns - column);
    const uint16_t* const from = data + column * stride;
    uint16_t* const to = panels + column / kPanelColumns * panel_stride + column % kPanelColumns;
    for (int64_t k = 0; k < depth;) {
      if (count == kSquare && k + kSquare <= depth && are_consecutive(offsets + k)) {
        transpose_square(from + offsets[k], stride, to + k * kPanelColumns, kPanelColumns);
        k += kSquare;
      } else {
        for (int64_t j = 0; j < count; ++j) to[k * kPanelColumns + j] = from[offsets[k] + j * stride];
        k += 1;
      }
    }
  }
}

template <DType Type>
void widen(const uint16_t* from, int64_t count, float* to) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) store(load_halves<Type>(from + index), to + index);
  if (index == count) return;
  uint16_t tail[kLanes] = {};
  std::copy_n(from + index, count - index, tail);
  store(load_halves<Type>(tail), to + index, count - index);
}

template <DType Type>
constexpr HalfMicrokernels kTable{.multiply_few = multiply_few<Type>,
                                  .multiply_and_widen = multiply_and_widen<Type>,
                                  .pack = pack,
                                  .widen = widen<Type>};

const HalfMicrokernels& table(DType dtype) { return dtype == DType::F16 ? kTable<DType::F16> : kTable<DType::BF16>; }

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const HalfMicrokernels& half_microkernels(Isa isa, DType dtype) { return COTAN_DISPATCH(isa, table)(dtype); }

}  // namespace cotan::cpu
#endif

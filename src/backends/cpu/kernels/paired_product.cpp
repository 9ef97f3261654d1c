// Scales the operands, covers the product with register tiles, and shares those among threads.
#include "backends/cpu/kernels/paired_product.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/paired_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

#ifndef COTAN_PAIRED_TILES
#define COTAN_PAIRED_TILES
namespace cotan::cpu::paired {

// Five rows of two vectors, two steps of B and two of A fill 16 registers.
constexpr int kRows = 5;
constexpr int kQuad = 4;

/// Heads the scaled rows of a strip in one block of depth, which follow it a quad of each at a time.
struct alignas(kCacheLineBytes) StripHeader {
  float unit[kRows];   // what the row was divided by
  float pairs[kRows];  // its sum of a0 a1
  bool is_uneven;      // whether any of the rows is
};
constexpr int64_t kHeaderFloats = sizeof(StripHeader) / sizeof(float);
constexpr int64_t strip_floats(int64_t depth) { return whole_lines(kHeaderFloats + kRows * depth); }

/// Some strips times one panel. C = clamp(product + bias + addend), as in a `BlockProduct`.
struct Sweep {
  const float* strips;
  float* panel;  // which is scaled where it lies
  int64_t rows, depth;
  float* c;
  int64_t c_pitch;
  const float *bias, *addend;
  float low, high;
};

}  // namespace cotan::cpu::paired
#endif

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace paired;

// A row of a panel has a plain vector, and then a paired one.
constexpr int64_t kWidth = 2 * kLanes;
// The strips come from L2 or L3, and are asked for this many floats ahead.
constexpr int64_t kLead = 160;

// Pairing costs an element that is so much smaller than its unit ten of its bits.
constexpr float kFaint = 0x1p-10F;
// The least has an inverse, and the largest leaves ordinary numbers beside an infinity their bits.
constexpr float kLeastUnit = 0x1p-126F, kLargestUnit = 0x1p60F;

/// The power of two at or below each magnitude, as far as units go. It is 0 for 0.
HWY_INLINE Floats unit_of(Floats largest) {
  const Floats power = hn::BitCast(kFloats, hn::BitCast(kWords, largest) & hn::Set(kWords, 0x7F800000));
  return hn::IfThenZeroElse(largest == zeros(), hn::Clamp(power, splat(kLeastUnit), splat(kLargestUnit)));
}
HWY_INLINE Floats inverse_of(Floats unit) { return hn::IfThenZeroElse(unit == zeros(), splat(1) / unit); }

/// An element's vote on pairing: 1 if it is near enough to its unit, -1 if it is faint, and 0 if it is 0.
HWY_INLINE Floats vote_of(Floats element, Floats unit) {
  return hn::IfThenZeroElse(element == zeros(),
                            hn::IfThenElse(hn::Abs(element) < unit * splat(kFaint), splat(-1), splat(1)));
}

/// Whether in any lane most elements are faint, or the largest is beyond all units.
HWY_INLINE bool is_uneven(Floats votes, Floats largest) {
  return !hn::AllTrue(kFloats, hn::And(votes >= zeros(), largest < splat(2 * kLargestUnit)));
}

/// The largest magnitude in each lane of an even number of vectors.
HWY_INLINE Floats largest_of(const float* first, int64_t count, int64_t stride) {
  Floats even = zeros(), odd = zeros();
  for (int64_t index = 0; index < count; index += 2) {
    even = hn::Max(even, hn::Abs(load(first + index * stride)));
    odd = hn::Max(odd, hn::Abs(load(first + (index + 1) * stride)));
  }
  return hn::Max(even, odd);
}

void scale_strip(const float* a, int64_t pitch, int64_t rows, int64_t depth, float* strip) {
  if (rows < kRows) std::fill_n(strip, strip_floats(depth), 0.F);
  auto& header = *reinterpret_cast<StripHeader*>(strip);
  header.is_uneven = false;
  for (int64_t row = 0; row < rows; ++row, a += pitch) {
    const Floats largest = hn::MaxOfLanes(kFloats, largest_of(a, depth / kLanes, kLanes));
    const Floats unit = unit_of(largest), inverse = inverse_of(unit);
    float* to = strip + kHeaderFloats + row * kQuad;
    Floats pairs_twice = zeros(), votes = zeros();
    for (int64_t k = 0; k < depth; k += kLanes) {
      const Floats given = load(a + k), scaled = given * inverse;
      votes += vote_of(given, unit);
      pairs_twice = hn::MulAdd(scaled, hn::Reverse2(kFloats, scaled), pairs_twice);
      float lanes[kLanes];
      store(scaled, lanes);
      COTAN_UNROLL
      for (int lane = 0; lane < kLanes; lane += kQuad, to += kRows * kQuad)
        std::memcpy(to, lanes + lane, kQuad * sizeof(float));
    }
    header.unit[row] = hn::GetLane(unit);
    header.pairs[row] = sum_of_lanes(pairs_twice) / 2;
    header.is_uneven |= is_uneven(hn::SumOfLanes(kFloats, votes), largest);
  }
}

/// As a `StripHeader`, for the paired columns.
struct ColumnFactors {
  Floats unit, pairs;
  bool is_uneven;
};

HWY_INLINE ColumnFactors scale_panel(float* panel, int64_t depth) {
  float* column = panel + kLanes;
  const Floats largest = largest_of(column, depth, kWidth), unit = unit_of(largest), inverse = inverse_of(unit);
  Floats pairs = zeros(), votes = zeros();
  for (int64_t k = 0; k < depth; k += 2, column += 2 * kWidth) {
    votes += vote_of(load(column), unit) + vote_of(load(column + kWidth), unit);
    const Floats b0 = load(column) * inverse, b1 = load(column + kWidth) * inverse;
    store(b0, column);
    store(b1, column + kWidth);
    pairs = hn::MulAdd(b0, b1, pairs);
  }
  return {.unit = unit, .pairs = pairs, .is_uneven = is_uneven(votes, largest)};
}

/// sum += b, in the sum's own register, of which there is none to spare.
HWY_INLINE void add_in_place(Floats& sum, Floats b) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("vaddps %1, %0, %0" : "+x"(sum.raw) : "x"(b.raw));
#else
  sum += b;
#endif
}

template <bool kPairs>
HWY_NOINLINE void multiply_tile(const float* a, const float* b, int64_t depth, float (&sums)[kRows][kWidth]) {
  Floats plain[kRows], paired[kRows];
  COTAN_UNROLL
  for (int row = 0; row < kRows; ++row) plain[row] = paired[row] = zeros();
  for (const float* const end = b + depth * kWidth; b != end; a += kRows * kQuad) {
    __builtin_prefetch(a + kLead);
    COTAN_UNROLL
    for (int step = 0; step < kQuad; step += 2, b += 2 * kWidth) {
      const Floats plain0 = load(b), b0 = load(b + kLanes), plain1 = load(b + kWidth), b1 = load(b + kWidth + kLanes);
      COTAN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Floats a0 = splat(a[row * kQuad + step]), a1 = splat(a[row * kQuad + step + 1]);
        accumulate(plain[row], a0, plain0);
        accumulate(plain[row], a1, plain1);
        if constexpr (kPairs) {
          add_in_place(a0, b1);
          add_in_place(a1, b0);
          accumulate(paired[row], a0, a1);
        } else {
          accumulate(paired[row], a0, b0);
          accumulate(paired[row], a1, b1);
        }
      }
    }
  }
  COTAN_UNROLL
  for (int row = 0; row < kRows; ++row) store(plain[row], sums[row]), store(paired[row], sums[row] + kLanes);
}

void sweep(const Sweep& given) {
  const Sweep s = given;  // a copy cannot alias the stores
  const ColumnFactors columns = scale_panel(s.panel, s.depth);
  const bool clamps = s.low != -kInfinity || s.high != kInfinity;
  const float* strip = s.strips;
  for (int64_t first = 0; first < s.rows; first += kRows, strip += strip_floats(s.depth)) {
    const int64_t rows = std::min<int64_t>(kRows, s.rows - first);
    for (int64_t row = first; row < first + rows; ++row) {
      __builtin_prefetch(s.c + row * s.c_pitch);
      if (s.addend) __builtin_prefetch(s.addend + row * s.c_pitch);
    }
    const auto& header = *reinterpret_cast<const StripHeader*>(strip);
    const bool pairs = !header.is_uneven && !columns.is_uneven;
    float sums[kRows][kWidth];
    (pairs ? multiply_tile<true> : multiply_tile<false>)(strip + kHeaderFloats, s.panel, s.depth, sums);
    for (int64_t row = 0; row < rows; ++row) {
      const auto finish = [&](Floats sum, int64_t column) COTAN_INLINE {
        const int64_t at = (first + row) * s.c_pitch + column;
        sum = hn::MulAdd(sum, splat(header.unit[row]), s.addend ? load(s.addend + at) : zeros());
        if (s.bias) sum += load(s.bias + column);
        store(clamps ? at_most(at_least(sum, splat(s.low)), splat(s.high)) : sum, s.c + at);
      };
      finish(load(sums[row]), 0);
      const Floats sum = load(sums[row] + kLanes);
      finish((pairs ? sum - splat(header.pairs[row]) - columns.pairs : sum) * columns.unit, kLanes);
    }
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

using paired::kRows;
using paired::strip_floats;

// A panel of this depth is 20 KiB, and leaves a strip room in L1.
constexpr int64_t kDepthBlock = 320;
// A slab is read again for each panel, so it should stay in L3. B is fetched once for so many rows.
constexpr int64_t kSlabFloats = 3 << 19;
constexpr int64_t kSlabStrips = 208;
// Fetching a block of B costs as much as multiplying it by about so many rows.
constexpr int64_t kRowsPerFetch = 20;
// With less, fetching B or scaling A costs more than pairing saves.
constexpr int64_t kFewestRows = 96, kFewestColumns = 192, kLeastDepth = 128;
constexpr double kCyclesPerScaled = 0.5;

/// From Zen 3 on, AMD's cores start two additions and two multiply-adds in a cycle.
bool has_idle_adders() {
#if HWY_ARCH_X86_64
  return __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

}  // namespace

/// Some rows of A over some blocks of depth, and all that its tasks need.
struct PairedProduct::Slab {
  int64_t first_row, rows, first_depth, end_depth;
  const PanelSource& b;
  float* c;
  const Epilogue& epilogue;
  float* scratch;

  int64_t strips() const { return ceil_div(rows, kRows); }
};

bool PairedProduct::takes(const PairedShape& shape) {
  const Microkernels& kernels = microkernels(active_isa());
  const int64_t width = kernels.panel_columns;
  return width == 2 * kernels.lanes && shape.columns % width == 0 && shape.depth % width == 0;
}

bool PairedProduct::suits(const PairedShape& shape) {
  return active_isa() == Isa::Avx2 && has_idle_adders() && takes(shape) && shape.rows >= kFewestRows &&
         shape.columns >= kFewestColumns && shape.depth >= kLeastDepth;
}

PairedProduct::PairedProduct(const PairedShape& shape, int threads)
    : shape_(shape),
      threads_(threads),
      isa_(active_isa()),
      depth_block_(round_up(ceil_div(shape.depth, ceil_div(shape.depth, kDepthBlock)), kGrain)),
      row_slabs_(ceil_div(shape.rows, kSlabStrips * kRows)),
      slab_strips_(ceil_div(ceil_div(shape.rows, kRows), row_slabs_)),
      slab_blocks_(std::clamp<int64_t>(kSlabFloats / (slab_strips_ * kRows * depth_block_), 1,
                                       ceil_div(shape.depth, depth_block_))) {
  const auto cost = [&](int64_t parts) {
    return ceil_div(column_blocks() * parts, threads) * (ceil_div(slab_strips_, parts) * kRows + kRowsPerFetch);
  };
  for (int64_t parts = 2; parts <= std::min<int64_t>(threads, slab_strips_); ++parts)
    if (cost(parts) < cost(row_parts_)) row_parts_ = parts;
}

int64_t PairedProduct::slab_floats() const { return slab_blocks_ * slab_strips_ * strip_floats(depth_block_); }
int64_t PairedProduct::worker_floats() const { return depth_block_ * kGrain; }
size_t PairedProduct::scratch_bytes() const { return (slab_floats() + threads_ * worker_floats()) * sizeof(float); }

void PairedProduct::run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, void* scratch) const {
  const int64_t strips = ceil_div(shape_.rows, kRows), slab_depth = slab_blocks_ * depth_block_;
  for (int64_t part = 0; part < row_slabs_; ++part) {
    const int64_t first_row = part_start(strips, row_slabs_, part) * kRows;
    const int64_t end_row = std::min(shape_.rows, part_start(strips, row_slabs_, part + 1) * kRows);
    for (int64_t first = 0; first < shape_.depth; first += slab_depth) {
      const Slab slab{.first_row = first_row,
                      .rows = end_row - first_row,
                      .first_depth = first,
                      .end_depth = std::min(shape_.depth, first + slab_depth),
                      .b = b,
                      .c = c,
                      .epilogue = epilogue,
                      .scratch = static_cast<float*>(scratch)};
      scale_rows(slab, a);
      parallel_for(threads_, row_parts_ * column_blocks(),
                   [&](int64_t task, int worker) { run_task(slab, task, worker); });
    }
  }
}

void PairedProduct::scale_rows(const Slab& slab, const float* a) const {
  const auto scale_strip = COTAN_DISPATCH(isa_, scale_strip);
  const double cycles = kCyclesPerScaled * static_cast<double>(kRows * (slab.end_depth - slab.first_depth));
  parallel_ranges(threads_, slab.strips(), cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t strip = begin; strip < end; ++strip) {
      const float* const rows = a + (slab.first_row + strip * kRows) * shape_.a_pitch;
      float* block = slab.scratch;
      for (int64_t first = slab.first_depth; first < slab.end_depth; first += depth_block_) {
        const int64_t depth = std::min(depth_block_, slab.end_depth - first);
        scale_strip(rows + first, shape_.a_pitch, std::min<int64_t>(kRows, slab.rows - strip * kRows), depth,
                    block + strip * strip_floats(depth));
        block += slab_strips_ * strip_floats(depth_block_);
      }
    }
  });
}

/// Takes one part of the slab's rows through one block of columns.
void PairedProduct::run_task(const Slab& slab, int64_t task, int worker) const {
  const int64_t part = task / column_blocks(), first_strip = part_start(slab.strips(), row_parts_, part);
  const int64_t end_row = std::min(slab.rows, part_start(slab.strips(), row_parts_, part + 1) * kRows);
  const int64_t first_column = task % column_blocks() * kGrain;
  const ResultBlock result{.first_row = slab.first_row + first_strip * kRows,
                           .rows = end_row - first_strip * kRows,
                           .first_column = first_column,
                           .columns = std::min(kGrain, shape_.columns - first_column)};
  if (result.rows <= 0) return;
  const Epilogue& epilogue = slab.epilogue;
  const auto sweep = COTAN_DISPATCH(isa_, sweep);
  float* const panels = slab.scratch + slab_floats() + worker * worker_floats();

  const float* block = slab.scratch;
  for (int64_t first = slab.first_depth; first < slab.end_depth; first += depth_block_) {
    const int64_t depth = std::min(depth_block_, slab.end_depth - first);
    const bool is_first = first == 0, is_last = first + depth == shape_.depth;
    const float* const addend = is_first ? epilogue.residual : slab.c;
    slab.b.decode({first, depth, first_column, result.columns}, panels);
    for (int64_t column = 0; column < result.columns; column += microkernels(isa_).panel_columns) {
      const int64_t at = result.first_row * shape_.c_pitch + first_column + column;
      sweep({.strips = block + first_strip * strip_floats(depth),
             .panel = panels + column * depth,
             .rows = result.rows,
             .depth = depth,
             .c = slab.c + at,
             .c_pitch = shape_.c_pitch,
             .bias = is_first && epilogue.bias ? epilogue.bias + first_column + column : nullptr,
             .addend = addend ? addend + at : nullptr,
             .low = is_last ? epilogue.low : -INFINITY,
             .high = is_last ? epilogue.high : INFINITY});
    }
    block += slab_strips_ * strip_floats(depth_block_);
  }
  if (slab.end_depth == shape_.depth && epilogue.on_block) epilogue.on_block(result, worker);
}

}  // namespace cotan::cpu
#endif

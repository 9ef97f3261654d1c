// Scales strips and panels, and multiplies them.
#include "backends/cpu/kernels/paired_tiles.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/paired_tiles.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/transposing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace paired;

constexpr int64_t kWidth = 2 * kLanes;  // of a panel
constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
constexpr int64_t kChunk = kRows * kLanes;  // a vector of each of a strip's rows

// Scaling takes a mean magnitude to between this and twice this. An element is then ordinary from 2 on.
constexpr float kScaledMean = 16;
// The least has an inverse, and the product of two of the largest is finite.
constexpr float kLeastUnit = 0x1p-126F, kLargestUnit = 0x1p60F;
// The share of each result's terms that must have two ordinary factors. Rectified activations have twice that.
constexpr float kLeastOverlap = 0.25F;
// For each step of depth. It is four times the correction of equal elements, at their largest.
constexpr float kLargestCorrection = 4 * kScaledMean * kScaledMean;

/// Heads a strip.
struct StripFactors {
  float unit[kRows];           // what the row was divided by
  float correction[kRows][2];  // less its sum of a0 a1, over the steps that each vector pairs
  float ordinary;              // the fewest such elements that a row has
};
static_assert(sizeof(StripFactors) == kCacheLineBytes);

/// The same for a panel, but with a count for each column.
struct PanelFactors {
  float unit[kWidth], correction[kWidth], ordinary[kWidth];
};

/// Which of a tile's two vectors is paired in a step of depth.
constexpr int paired_side(int step) { return 1 - step / 2 % 2; }

/// Scales a row or a column in each lane, and counts its ordinary elements.
class Scaler {
 public:
  HWY_INLINE Scaler(Floats sum_of_magnitudes, int64_t depth)
      : sum_(sum_of_magnitudes), depth_(splat(static_cast<float>(depth))) {
    const Floats exponent = wanted_unit() & splat(kInfinity);
    unit_ = hn::Clamp(exponent, splat(kLeastUnit), splat(kLargestUnit));
    inverse_ = hn::BitCast(kFloats, hn::BitCast(kWords, splat(0x1p127F)) - hn::BitCast(kWords, unit_));
  }

  /// The highest bit of an exponent is set from 2 on, and alone it spells 2.
  HWY_INLINE void scale(Floats& first, Floats& second) {
    first *= inverse_, second *= inverse_;
    marks_ += (first & splat(2)) + (second & splat(2));
  }
  HWY_INLINE void join_lanes() { marks_ = hn::SumOfLanes(kFloats, marks_); }

  /// Zeros get a unit of 0, which makes their results exact whatever the tile has summed.
  HWY_INLINE Floats unit() const { return hn::IfThenZeroElse(sum_ == zeros(), unit_); }
  /// None count beside a large correction, which sets the size of the sums and so of their errors.
  HWY_INLINE Floats ordinary(Floats correction) const {
    const auto is_modest = hn::Abs(correction) <= depth_ * splat(kLargestCorrection);
    const Floats count =
        hn::IfThenElseZero(hn::And(is_modest, wanted_unit() < splat(kLargestUnit)), marks_ * splat(0.5F));
    return hn::IfThenElse(sum_ == zeros(), depth_, count);
  }

 private:
  HWY_INLINE Floats wanted_unit() const { return sum_ * (splat(1 / kScaledMean) / depth_); }

  Floats sum_, depth_, unit_, inverse_, marks_ = zeros();
};

/// Rows whose vectors lie a step apart.
struct StripSource {
  const float* data;
  int64_t rows, row_stride, step;
  int64_t ahead;  // from an element to one that is worth prefetching

  /// A short strip repeats its last row.
  const float* row(int64_t index) const { return data + std::min(index, rows - 1) * row_stride; }
};

HWY_INLINE void scale_row(const StripSource& source, int row, float sum, int64_t depth, float* strip) {
  Scaler scaler(splat(sum), depth);
  Floats even = zeros(), odd = zeros();
  const float* from = source.row(row);
  float* to = strip + kLineFloats + row * kLanes;
  for (int64_t k = 0; k < depth; k += kWidth, from += 2 * source.step, to += 2 * kChunk) {
    __builtin_prefetch(from + source.ahead);
    Floats first = load(from), second = load(from + source.step);
    scaler.scale(first, second);
    store(first, to), store(second, to + kChunk);
    even = hn::NegMulAdd(first, hn::Reverse2(kFloats, first), even);
    odd = hn::NegMulAdd(second, hn::Reverse2(kFloats, second), odd);
  }
  scaler.join_lanes();
  float lanes[kLanes], correction[2] = {};
  store(even + odd, lanes);
  COTAN_UNROLL
  for (int lane = 0; lane < kLanes; lane += 2) correction[paired_side(lane)] += lanes[lane];
  auto& factors = *reinterpret_cast<StripFactors*>(strip);
  factors.unit[row] = hn::GetLane(scaler.unit());
  std::copy_n(correction, 2, factors.correction[row]);
  const Floats larger = splat(std::max(std::abs(correction[0]), std::abs(correction[1])));
  factors.ordinary = std::min(factors.ordinary, hn::GetLane(scaler.ordinary(larger)));
}

/// The source may be the strip itself, since the repeats of a row are written before that row is.
HWY_INLINE void scale_strip(const StripSource& source, int64_t depth, float* strip) {
  Floats lane_sums[kRows];
  COTAN_UNROLL
  for (Floats& sum : lane_sums) sum = zeros();
  for (int64_t at = 0; at < depth / kLanes * source.step; at += source.step) {
    COTAN_UNROLL
    for (int row = 0; row < kRows; ++row) lane_sums[row] += hn::Abs(load(source.row(row) + at));
  }
  float sums[kRows];
  COTAN_UNROLL
  for (int row = 0; row < kRows; ++row) sums[row] = sum_of_lanes(lane_sums[row]);
  reinterpret_cast<StripFactors*>(strip)->ordinary = kInfinity;
  for (int row = kRows - 1; row >= 0; --row) scale_row(source, row, sums[row], depth, strip);
}

/// Copies a column-major A into its strips, going along its memory.
void transpose_rows(const RowsOfA a, float* strips) {
  int64_t places[kMostRows];
  for (int64_t row = 0; row < a.rows; ++row)
    places[row] = row / kRows * strip_floats(a.depth) + kLineFloats + row % kRows * kLanes;
  for (int64_t k = 0; k < a.depth; k += kLanes, strips += kChunk) {
    const float* const from = a.data + k * a.depth_stride;
    int64_t row = 0;
    for (; row + 4 <= a.rows; row += 4) {
      // The four passes over a cache line's rows share out the lines that come two vectors of depth later.
      const float* const later = from + (kWidth + row % kLineFloats / 2) * a.depth_stride + row;
      __builtin_prefetch(later, 0, 2), __builtin_prefetch(later + a.depth_stride, 0, 2);
      for_four_columns(from + row, a.depth_stride,
                       [&](int j, Floats steps) COTAN_INLINE { store(steps, strips + places[row + j]); });
    }
    for (; row < a.rows; ++row)
      for (int64_t step = 0; step < kLanes; ++step) strips[places[row] + step] = from[step * a.depth_stride + row];
  }
}

void scale_rows(const RowsOfA& a, float* strip) {
  const bool is_transposed = a.depth_stride != 1;
  if (is_transposed) transpose_rows(a, strip);
  const int64_t pitch = strip_floats(a.depth), stride = a.row_stride;
  for (int64_t first = 0; first < a.rows; first += kRows, strip += pitch) {
    if (is_transposed)
      scale_strip({strip + kLineFloats, a.rows - first, kLanes, kChunk, pitch}, a.depth, strip);
    else
      scale_strip({a.data + first * stride, a.rows - first, stride, kLanes, kRows * stride}, a.depth, strip);
  }
}

void scale_panel(float* panel, int64_t depth, PanelFactors& factors) {
  const float* const end = panel + depth * kWidth;
  Floats sums[] = {zeros(), zeros(), zeros(), zeros()};
  for (const float* at = panel; at != end; at += 2 * kWidth) {
    COTAN_UNROLL
    for (int index = 0; index < 4; ++index) sums[index] += hn::Abs(load(at + index * kLanes));
  }
  Scaler scalers[] = {{sums[0] + sums[2], depth}, {sums[1] + sums[3], depth}};
  Floats corrections[] = {zeros(), zeros()};
  for (float* at = panel; at != end; at += 4 * kWidth) {
    COTAN_UNROLL
    for (int index = 0; index < 4; ++index) {
      const int step = index / 2 * 2, side = index % 2;
      float* const first = at + step * kWidth + side * kLanes;
      Floats b0 = load(first), b1 = load(first + kWidth);
      scalers[side].scale(b0, b1);
      store(b0, first), store(b1, first + kWidth);
      if (side == paired_side(step)) corrections[side] = hn::NegMulAdd(b0, b1, corrections[side]);
    }
  }
  COTAN_UNROLL
  for (int side = 0; side < 2; ++side) {
    store(scalers[side].unit(), factors.unit + side * kLanes);
    store(corrections[side], factors.correction + side * kLanes);
    store(scalers[side].ordinary(corrections[side]), factors.ordinary + side * kLanes);
  }
}

void scale_block(float* block, int64_t depth, int64_t columns) {
  auto* factors = reinterpret_cast<PanelFactors*>(block + depth * columns);
  for (int64_t column = 0; column < columns; column += kWidth) scale_panel(block + column * depth, depth, *factors++);
}

/// Two steps of depth, for one of a tile's vectors.
struct Steps {
  Floats b0, b1;
  HWY_INLINE explicit Steps(const float* b) : b0(load(b)), b1(load(b + kWidth)) {}
};

/// Adds two steps to one row of a tile. If it pairs, that is done for the second vector.
template <bool kPairs>
HWY_INLINE void add_steps(const float* a, Floats& first, const Steps& b, Floats& second, const Steps& other) {
#if HWY_TARGET == HWY_AVX2  // with no register to spare, GCC would spill a sum
  if constexpr (kPairs) {
    __m256 a0, a1, plain = first.raw, paired = second.raw;
    asm volatile(
        "vbroadcastss %4, %2; vbroadcastss %5, %3; vfmadd231ps %6, %2, %0; vfmadd231ps %7, %3, %0;"
        "vaddps %9, %2, %2; vaddps %8, %3, %3; vfmadd231ps %3, %2, %1"
        : "+x"(plain), "+x"(paired), "=&x"(a0), "=&x"(a1)
        : "m"(a[0]), "m"(a[1]), "x"(b.b0.raw), "x"(b.b1.raw), "x"(other.b0.raw), "x"(other.b1.raw));
    first.raw = plain, second.raw = paired;
    return;
  }
#endif
  const Floats a0 = splat(a[0]), a1 = splat(a[1]);
  accumulate(first, a0, b.b0);
  accumulate(second, kPairs ? a0 + other.b1 : a0, kPairs ? a1 + other.b0 : other.b0);
  accumulate(first, a1, b.b1);
  if constexpr (!kPairs) accumulate(second, a1, other.b1);
}

/// Where a tile is, in B and in C.
struct Place {
  const float* panel;
  const PanelFactors* factors;
  const float *bias, *addend;
  float* c;
};

template <bool kPairs>
class Tile {
 public:
  HWY_INLINE Tile(const StripFactors& rows, const PanelFactors& columns) {
    for_each([&](Floats& sum, int row, int j) COTAN_INLINE {
      sum = kPairs ? splat(rows.correction[row][j / kLanes]) + load(columns.correction + j) : zeros();
    });
  }

  HWY_INLINE void add_products(const float* a, const float* b, int64_t depth) {
    for (const float* const end = b + depth * kWidth; b != end; a += kChunk, b += kLanes * kWidth) {
      keep_in_register(a), keep_in_register(b);
      COTAN_UNROLL
      for (int step = 0; step < kLanes; step += 2) {
        const int paired = paired_side(step), plain = 1 - paired;
        const Steps plain_b(b + step * kWidth + plain * kLanes), paired_b(b + step * kWidth + paired * kLanes);
        COTAN_UNROLL
        for (int row = 0; row < kRows; ++row)
          add_steps<kPairs>(a + row * kLanes + step, sums_[row][plain], plain_b, sums_[row][paired], paired_b);
      }
    }
  }

  /// For a strip of so few rows. The odd steps are summed apart, in two of the other rows, to hide their latency.
  HWY_INLINE void add_products_of_two_rows(const float* a, const float* b, int64_t depth) {
    for (const float* const end = b + depth * kWidth; b != end; a += kChunk) {
      COTAN_UNROLL
      for (int step = 0; step < kLanes; ++step, b += kWidth) {
        const Floats left = load(b), right = load(b + kLanes);
        COTAN_UNROLL
        for (int row = 0; row < 2; ++row) {
          const Floats factor = splat(a[row * kLanes + step]);
          accumulate(sums_[row + step % 2 * 2][0], factor, left);
          accumulate(sums_[row + step % 2 * 2][1], factor, right);
        }
      }
    }
    COTAN_UNROLL
    for (int row = 0; row < 2; ++row) sums_[row][0] += sums_[row + 2][0], sums_[row][1] += sums_[row + 2][1];
  }

  HWY_INLINE void finish(const StripFactors& rows, const Place& place, const Sweep& s, int64_t count, bool clamps) {
    for_each([&](Floats& sum, int row, int j) COTAN_INLINE {
      sum = hn::MulAdd(sum, splat(rows.unit[row]) * load(place.factors->unit + j), load(place.bias + j));
    });
    if (const float* addend = place.addend)
      for_each_in(addend, count, s.c_pitch, [](Floats& sum, const float* at) COTAN_INLINE { sum += load(at); });
    if (clamps)
      for_each([&](Floats& sum, int, int) COTAN_INLINE { sum = at_most(at_least(sum, splat(s.low)), splat(s.high)); });
    for_each_in(place.c, count, s.c_pitch, [](Floats sum, float* at) COTAN_INLINE { store(sum, at); });
  }

 private:
  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
    COTAN_UNROLL
    for (int row = 0; row < kRows; ++row) body(sums_[row][0], row, 0), body(sums_[row][1], row, kLanes);
  }

  /// Calls `body(sum, address)` for the first rows of the tile.
  template <class Pointer, class Body>
  HWY_INLINE void for_each_in(Pointer at, int64_t rows, int64_t pitch, const Body& body) {
    COTAN_UNROLL
    for (int row = 0; row < kRows; ++row, at += pitch) {
      if (row == rows) return;
      keep_in_register(at);
      body(sums_[row][0], at), body(sums_[row][1], at + kLanes);
    }
  }

  Floats sums_[kRows][2];
};

template <bool kPairs>
HWY_INLINE void multiply_tile(const Sweep& s, const float* strip, const Place& place, int64_t rows, bool clamps) {
  const auto& factors = *reinterpret_cast<const StripFactors*>(strip);
  Tile<kPairs> tile(factors, *place.factors);
  if (!kPairs && rows <= 2)
    tile.add_products_of_two_rows(strip + kLineFloats, place.panel, s.depth);
  else
    tile.add_products(strip + kLineFloats, place.panel, s.depth);
  tile.finish(factors, place, s, rows, clamps);
}

HWY_INLINE void prefetch_tile(const float* at, int64_t pitch) {
  COTAN_UNROLL
  for (int row = 0; row < kRows; ++row, at += pitch) keep_in_register(at), __builtin_prefetch(at);
}

HWY_INLINE void prefetch_piece(Upcoming& next) {
  if (next.runs == 0) return;
  const float *at = next.run + next.done, *const end = at + next.piece_floats;
  for (; at < end; at += kLineFloats) __builtin_prefetch(at, 0, 2);
  next.done += next.piece_floats;
  if (next.done >= next.run_floats) next.run += next.run_stride, next.done = 0, --next.runs;
}

/// A panel stays in L1 while all the strips pass.
void multiply(const Sweep& s, Upcoming& upcoming) {
  static constexpr float kNoBias[kWidth] = {};
  const bool clamps = s.low != -kInfinity || s.high != kInfinity;
  const int64_t strip_pitch = strip_floats(s.depth), tile_pitch = kRows * s.c_pitch;
  const auto* factors = reinterpret_cast<const PanelFactors*>(s.block + s.depth * s.columns);
  for (int64_t column = 0; column < s.columns; column += kWidth, ++factors) {
    const Floats fewest = hn::MinOfLanes(kFloats, hn::Min(load(factors->ordinary), load(factors->ordinary + kLanes)));
    const float needed = (1 + kLeastOverlap) * static_cast<float>(s.depth) - hn::GetLane(fewest);
    Place place{.panel = s.block + column * s.depth,
                .factors = factors,
                .bias = s.bias ? s.bias + column : kNoBias,
                .addend = s.addend ? s.addend + column : nullptr,
                .c = s.c + column};
    const float* strip = s.strips;
    for (int64_t rows = s.rows; rows > 0; rows -= kRows, strip += strip_pitch, place.c += tile_pitch) {
      prefetch_tile(place.c, s.c_pitch);
      if (s.addend && s.addend != s.c) prefetch_tile(place.addend, s.c_pitch);
      prefetch_piece(upcoming);
      if (rows > 2 && reinterpret_cast<const StripFactors*>(strip)->ordinary >= needed)
        multiply_tile<true>(s, strip, place, rows, clamps);
      else
        multiply_tile<false>(s, strip, place, rows, clamps);
      if (place.addend) place.addend += tile_pitch;
    }
  }
}

const Kernels* table() {
  static constexpr Kernels kTable{scale_rows, scale_block, multiply};
  return kRegisters == 16 ? &kTable : nullptr;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const paired::Kernels* paired::kernels_for(Isa isa) { return COTAN_DISPATCH(isa, table)(); }

}  // namespace cotan::cpu
#endif

// Each transform is a map on one axis, applied down the columns of a tile and then along its rows.
#include "backends/cpu/kernels/winograd_transforms.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/winograd_transforms.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/halves-inl.h"
#include "backends/cpu/kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace winograd;

/// F(2, 3), on the points 0, 1, -1 and infinity.
struct SmallTile {
  static constexpr int kTile = 2, kPoints = 4;

  static HWY_INLINE Line<4> input(const Line<4>& d) { return {d[0] - d[2], d[2] + d[1], d[2] - d[1], d[3] - d[1]}; }
  static HWY_INLINE Line<2> output(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]}; }
  static HWY_INLINE Line<4> output_gradient(const Line<2>& y) { return {y[0], y[0] + y[1], y[0] - y[1], y[1]}; }
  static HWY_INLINE Line<4> filter(const Line<3>& g) {
    const Floats even = (g[0] + g[2]) * splat(0.5f);
    return {g[0], plus(even, 0.5f, g[1]), plus(even, -0.5f, g[1]), g[2]};
  }
  static HWY_INLINE Line<3> filter_gradient(const Line<4>& u) {
    return {plus(u[0], 0.5f, u[1] + u[2]), (u[1] - u[2]) * splat(0.5f), plus(u[3], 0.5f, u[1] + u[2])};
  }
};

/// F(4, 3), on the points 0, a, -a, b, -b and infinity. With a and b to either side of 1 the rounding errors are
/// several times smaller than with the usual 1 and 2.
struct LargeTile {
  static constexpr int kTile = 4, kPoints = 6;
  static constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
  // Lagrange's denominators for 0, a and b, inverted.
  static constexpr float kAt0 = 1 / (kA2 * kB2), kAtA = 0.5f / (kA2 * (kA2 - kB2)), kAtB = 0.5f / (kB2 * (kB2 - kA2));

  static HWY_INLINE Line<6> input(const Line<6>& d) {
    const Floats even_a = plus(d[4], -kB2, d[2]), odd_a = plus(d[3], -kB2, d[1]);
    const Floats even_b = plus(d[4], -kA2, d[2]), odd_b = plus(d[3], -kA2, d[1]);
    return {plus(plus(d[4], -kA2 - kB2, d[2]), kA2 * kB2, d[0]),
            plus(even_a, kA, odd_a),
            plus(even_a, -kA, odd_a),
            plus(even_b, kB, odd_b),
            plus(even_b, -kB, odd_b),
            plus(plus(d[5], -kA2 - kB2, d[3]), kA2 * kB2, d[1])};
  }
  static HWY_INLINE Line<4> output(const Line<6>& m) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, plus(odd_a * splat(kA), kB, odd_b), plus(even_a * splat(kA2), kB2, even_b),
            plus(plus(m[5], kA2 * kA, odd_a), kB2 * kB, odd_b)};
  }
  static HWY_INLINE Line<6> output_gradient(const Line<4>& y) {
    const Floats even_a = plus(y[0], kA2, y[2]), odd_a = plus(y[1], kA2, y[3]);
    const Floats even_b = plus(y[0], kB2, y[2]), odd_b = plus(y[1], kB2, y[3]);
    return {y[0], plus(even_a, kA, odd_a), plus(even_a, -kA, odd_a), plus(even_b, kB, odd_b), plus(even_b, -kB, odd_b),
            y[3]};
  }
  static HWY_INLINE Line<6> filter(const Line<3>& g) {
    const Floats even_a = plus(g[0], kA2, g[2]) * splat(kAtA), even_b = plus(g[0], kB2, g[2]) * splat(kAtB);
    return {g[0] * splat(kAt0),
            plus(even_a, kA * kAtA, g[1]),
            plus(even_a, -kA * kAtA, g[1]),
            plus(even_b, kB * kAtB, g[1]),
            plus(even_b, -kB * kAtB, g[1]),
            g[2]};
  }
  static HWY_INLINE Line<3> filter_gradient(const Line<6>& u) {
    const Floats even_a = (u[1] + u[2]) * splat(kAtA), even_b = (u[3] + u[4]) * splat(kAtB);
    return {plus(even_a + even_b, kAt0, u[0]), plus((u[1] - u[2]) * splat(kA * kAtA), kB * kAtB, u[3] - u[4]),
            plus(plus(u[5], kA2, even_a), kB2, even_b)};
  }
};

/// Calls `write(row, column, value)` on the transform of the square that `read(row, column)` gives.
template <int From, int To, class Read, class Write>
HWY_INLINE void transform(Line<To> (*map)(const Line<From>&), const Read& read, const Write& write) {
  Line<From> halfway[To];
  for (int column = 0; column < From; ++column) {
    Line<From> line;
    COTAN_UNROLL
    for (int row = 0; row < From; ++row) line.at[row] = read(row, column);
    const Line<To> mapped = map(line);
    COTAN_UNROLL
    for (int row = 0; row < To; ++row) halfway[row].at[column] = mapped[row];
  }
  for (int row = 0; row < To; ++row) {
    const Line<To> mapped = map(halfway[row]);
    COTAN_UNROLL
    for (int column = 0; column < To; ++column) write(row, column, mapped[column]);
  }
}

HWY_INLINE bool holds(Interval interval, int64_t index) { return index >= interval.begin && index < interval.end; }

template <int Side, int Points, Line<Points> (*Map)(const Line<Side>&)>
float image_to_points(const float* image, const TilePlace& given, int64_t channels, float* points,
                      const PointLayout& layout) {
  const TilePlace place = given;  // copies cannot alias the stores
  const int64_t point_stride = layout.point_stride;
  const bool is_whole = place.rows.end - place.rows.begin == Side && place.columns.end - place.columns.begin == Side;
  int64_t in_block = 0;
  Largest largest{};
  for_each_vector(channels, [&](int64_t channel, auto lanes) COTAN_INLINE {
    const auto read = [&](int row, int column) COTAN_INLINE {
      const int64_t at = place.corner + channel + row * place.row_stride + column * place.column_stride;
      __builtin_prefetch(image + at + place.ahead, 0, 2);
      return largest.see(load(image + at, lanes));
    };
    const auto read_padded = [&](int row, int column) COTAN_INLINE {
      return holds(place.columns, column) && holds(place.rows, row) ? read(row, column) : zeros();
    };
    const auto write = [&](int row, int column, Floats value)
                           COTAN_INLINE { store(value, points + in_block + (row * Points + column) * point_stride); };
    if (std::is_same_v<decltype(lanes), AllLanes> && is_whole)
      transform(Map, read, write);
    else
      transform(Map, read_padded, write);
    in_block += kLanes;
    if (in_block == layout.block) in_block = 0, points += layout.block_stride;
  });
  return largest.get();
}

template <class Tile>
void output(const float* points, int64_t point_stride, int64_t channels, const Epilogue& epilogue,
            const TilePlace& given, float* image) {
  const TilePlace place = given;
  const Floats low = splat(epilogue.low), high = splat(epilogue.high);
  const float* const residual = epilogue.residual;
  for_each_vector(channels, [&](int64_t channel, auto lanes) COTAN_INLINE {
    const Floats bias = epilogue.bias ? load(epilogue.bias + channel, lanes) : zeros();
    transform(
        Tile::output,
        [&](int row, int column)
            COTAN_INLINE { return load(points + (row * Tile::kPoints + column) * point_stride + channel); },
        [&](int row, int column, Floats value) COTAN_INLINE {
          if (row >= place.rows.end || column >= place.columns.end) return;
          const int64_t at = place.corner + row * place.row_stride + column * place.column_stride + channel;
          __builtin_prefetch(image + at + place.ahead, 0, 2);
          if (residual) {
            __builtin_prefetch(residual + at + place.ahead, 0, 2);
            value += load(residual + at, lanes);
          }
          store(at_most(at_least(value + bias, low), high), image + at, lanes);
        });
  });
}

template <class Tile, DType Type, class Element>
void filter_of_type(const Element* taps, int64_t filters, int64_t width, bool flips, float* points,
                    int64_t point_stride) {
  const int64_t step = flips ? -width : width;
  if (flips) taps += 8 * width;
  const auto load_taps = [](const Element* from) COTAN_INLINE {
    if constexpr (Type == DType::F32)
      return load(from);
    else
      return load_halves<Type>(from);
  };
  for (int64_t index = 0; index < filters; ++index, taps += 9 * width, points += width)
    for (int64_t j = 0; j < width; j += kLanes)
      transform(
          Tile::filter,
          [&](int row, int column) COTAN_INLINE { return load_taps(taps + (row * 3 + column) * step + j); },
          [&](int row, int column, Floats value)
              COTAN_INLINE { store(value, points + (row * Tile::kPoints + column) * point_stride + j); });
}

template <class Tile>
void filter(const void* taps, DType dtype, int64_t filters, int64_t width, bool flips, float* points,
            int64_t point_stride) {
  using enum DType;
  if (dtype == F32)
    return filter_of_type<Tile, F32>(static_cast<const float*>(taps), filters, width, flips, points, point_stride);
  const auto of_halves = dtype == F16 ? filter_of_type<Tile, F16, uint16_t> : filter_of_type<Tile, BF16, uint16_t>;
  of_halves(static_cast<const uint16_t*>(taps), filters, width, flips, points, point_stride);
}

template <class Tile>
void filter_gradient(const float* points, int64_t point_stride, int64_t filters, int64_t width, bool adds,
                     float* taps) {
  for (int64_t index = 0; index < filters; ++index, taps += 9 * width, points += width)
    for (int64_t j = 0; j < width; j += kLanes)
      transform(
          Tile::filter_gradient,
          [&](int row, int column)
              COTAN_INLINE { return load(points + (row * Tile::kPoints + column) * point_stride + j); },
          [&](int row, int column, Floats value) COTAN_INLINE {
            float* tap = taps + (row * 3 + column) * width + j;
            store(adds ? value + load(tap) : value, tap);
          });
}

void measure_taps(const float* taps, int64_t filters, int64_t width, float* sizes) {
  Largest largest[9] = {};
  for (int64_t index = 0; index < filters; ++index, taps += 9 * width) {
    for (int64_t j = 0; j < width; j += kLanes) {
      COTAN_UNROLL
      for (int tap = 0; tap < 9; ++tap) largest[tap].see(load(taps + tap * width + j));
    }
  }
  COTAN_UNROLL
  for (int tap = 0; tap < 9; ++tap) sizes[tap] = std::max(sizes[tap], largest[tap].get());
}

template <class Tile>
constexpr WinogradTransforms kTransforms{
    .input = image_to_points<Tile::kPoints, Tile::kPoints, Tile::input>,
    .output = output<Tile>,
    .filter = filter<Tile>,
    .output_gradient = image_to_points<Tile::kTile, Tile::kPoints, Tile::output_gradient>,
    .filter_gradient = filter_gradient<Tile>,
    .largest = largest_of,
    .measure_taps = measure_taps};

const WinogradTransforms& table(int tile) { return tile == 4 ? kTransforms<LargeTile> : kTransforms<SmallTile>; }

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const WinogradTransforms& winograd_transforms(Isa isa, int tile) { return COTAN_DISPATCH(isa, table)(tile); }

}  // namespace cotan::cpu
#endif

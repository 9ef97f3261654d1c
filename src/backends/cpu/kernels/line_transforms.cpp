// Toom and Cook's evaluation and interpolation, with all coefficients worked out from the points at compile time.
#include "backends/cpu/kernels/line_transforms.h"

#include <array>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/line_transforms.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace winograd;

/// The coefficients of a polynomial in x^2, from the constant up.
using EvenPolynomial = std::array<float, 4>;

/// The points come in pairs, a and -a, whose sums share their even and odd halves. Then comes 0, if there is room for
/// it, and infinity.
struct Points {
  int pairs;
  float a[3];

  /// The product of x^2 - a^2 over the pairs.
  constexpr EvenPolynomial vanishing(int left_out = -1) const {
    EvenPolynomial product{1};
    for (int pair = 0; pair < pairs; ++pair) {
      if (pair == left_out) continue;
      for (int k = 3; k >= 0; --k) product[k] = (k > 0 ? product[k - 1] : 0) - a[pair] * a[pair] * product[k];
    }
    return product;
  }

  /// Lagrange's denominator for a.
  constexpr double denominator(int pair, bool has_zero) const {
    double product = has_zero ? 2 * a[pair] * a[pair] : 2 * a[pair];
    for (int other = 0; other < pairs; ++other)
      if (other != pair) product *= a[pair] * a[pair] - a[other] * a[other];
    return product;
  }
};

// For three, four and five taps. Of all multiples of 1/8 these magnify rounding errors least: 2.9, 3.8 and 5.5 times.
constexpr Points kPoints[] = {{2, {0.625f, 1.5f}}, {3, {0.25f, 0.875f, 1.75f}}, {3, {0.5f, 1, 2}}};

/// F(4, Taps)
template <int Taps>
struct Piece {
  static constexpr int kSize = kLineTile + Taps - 1, kPairs = kPoints[Taps - 3].pairs, kZeros = 1 - kSize % 2;

  struct Pair {
    float powers[5], scaled_powers[5];  // of a; the latter over its denominator
    EvenPolynomial others;
  };
  static constexpr EvenPolynomial kAll = kPoints[Taps - 3].vanishing();
  static constexpr std::array<Pair, kPairs> kTable = [] {
    const Points& points = kPoints[Taps - 3];
    std::array<Pair, kPairs> table{};
    for (int pair = 0; pair < kPairs; ++pair) {
      table[pair].others = points.vanishing(pair);
      for (int k = 0; k < 5; ++k) {
        table[pair].powers[k] = k == 0 ? 1 : table[pair].powers[k - 1] * points.a[pair];
        table[pair].scaled_powers[k] = static_cast<float>(table[pair].powers[k] / points.denominator(pair, kZeros));
      }
    }
    return table;
  }();

  /// Every other value from `first` on, weighed by a polynomial whose last coefficient is 1.
  static HWY_INLINE Floats weighed(const Line<kSize>& d, int first, const EvenPolynomial& weights, int degree) {
    Floats sum = d[first + 2 * degree];
    COTAN_UNROLL
    for (int k = 0; k < degree; ++k) sum = plus(sum, weights[k], d[first + 2 * k]);
    return sum;
  }

  static HWY_INLINE Line<kSize> input(const Line<kSize>& d) {
    Line<kSize> points;
    COTAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Floats lower = weighed(d, kZeros, kTable[pair].others, kPairs - 1);
      const Floats upper = weighed(d, kZeros + 1, kTable[pair].others, kPairs - 1);
      points.at[2 * pair] = plus(upper, kTable[pair].powers[1], lower);
      points.at[2 * pair + 1] = plus(upper, -kTable[pair].powers[1], lower);
    }
    if constexpr (kZeros) points.at[2 * kPairs] = weighed(d, 0, kAll, kPairs);
    points.at[kSize - 1] = weighed(d, kZeros, kAll, kPairs);
    return points;
  }

  static HWY_INLINE Line<kSize> filter(const Line<Taps>& g) {
    Line<kSize> points;
    COTAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const float* const weights = kTable[pair].scaled_powers;
      Floats halves[] = {g[0] * splat(weights[0]), g[1] * splat(weights[1])};
      COTAN_UNROLL
      for (int k = 2; k < Taps; ++k) halves[k % 2] = plus(halves[k % 2], weights[k], g[k]);
      points.at[2 * pair] = halves[0] + halves[1];
      // Without 0 among the points, the denominator for -a has the other sign.
      points.at[2 * pair + 1] = kZeros ? halves[0] - halves[1] : halves[1] - halves[0];
    }
    if constexpr (kZeros) points.at[2 * kPairs] = g[0] * splat(1 / kAll[0]);
    points.at[kSize - 1] = g[Taps - 1];
    return points;
  }

  static HWY_INLINE Line<kLineTile> output(const Line<kSize>& m, Floats bias) {
    Line<kLineTile> y{kZeros ? bias + m[2 * kPairs] : bias, bias, bias, bias + m[kSize - 1]};
    COTAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Floats halves[] = {m[2 * pair] + m[2 * pair + 1], m[2 * pair] - m[2 * pair + 1]};
      COTAN_UNROLL
      for (int k = 0; k < kLineTile; ++k) y.at[k] = plus(y[k], kTable[pair].powers[k], halves[k % 2]);
    }
    return y;
  }
};

template <int Size, class Read>
HWY_INLINE Line<Size> line_of(const Read& read) {
  Line<Size> line;
  COTAN_UNROLL
  for (int index = 0; index < Size; ++index) line.at[index] = read(index);
  return line;
}

template <int Size, class Lanes>
HWY_INLINE void store_points(const Line<Size>& line, float* to, int64_t point_stride, Lanes lanes) {
  COTAN_UNROLL
  for (int point = 0; point < Size; ++point) store(line[point], to + point * point_stride, lanes);
}

void measure(const float* image, const LinePlace& place, int64_t pixels, int64_t channels, float* sizes) {
  const auto [start, stride, inside] = place;
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    const bool is_inside = pixel >= inside.begin && pixel < inside.end;
    sizes[pixel] = is_inside ? largest_of(image + (start + pixel * stride), channels) : 0;
  }
}

template <class Piece>
void input(const float* image, const LinePlace& place, int64_t tiles, const PointRows& points) {
  const int64_t stride = place.stride, point_stride = points.point_stride, channels = points.pitch;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first = tile * kLineTile, start = place.start + first * stride;
    const int64_t begin = place.inside.begin - first, end = place.inside.end - first;
    float* const row = points.data + tile * channels;
    const auto transform = [&](const auto& is_inside) COTAN_INLINE {
      for_each_vector(channels, [&](int64_t channel, auto lanes) COTAN_INLINE {
        const auto read = [&](int pixel) COTAN_INLINE {
          return is_inside(pixel) ? load(image + (start + channel + pixel * stride), lanes) : zeros();
        };
        store_points(Piece::input(line_of<Piece::kSize>(read)), row + channel, point_stride, lanes);
      });
    };
    if (begin <= 0 && end >= Piece::kSize)
      transform([](int) { return true; });
    else
      transform([&](int pixel) { return pixel >= begin && pixel < end; });
  }
}

template <int Taps>
void filter(const FilterPiece& given, const PointRows& rows, float* sizes) {
  const FilterPiece piece = given;  // copies cannot alias the stores
  const PointRows points = rows;
  Largest largest[Taps] = {};
  for (int64_t channel = 0; channel < piece.channels; ++channel) {
    for (int64_t column = 0; column < piece.columns; column += kLanes) {
      const float* const taps = piece.data + channel * piece.channel_stride + column;
      const auto read = [&](int tap) COTAN_INLINE {
        return tap < piece.taps ? largest[tap].see(load(taps + tap * piece.tap_stride)) : zeros();
      };
      store_points(Piece<Taps>::filter(line_of<Taps>(read)), points.data + channel * points.pitch + column,
                   points.point_stride, AllLanes{});
    }
  }
  COTAN_UNROLL
  for (int tap = 0; tap < Taps; ++tap) sizes[tap] = largest[tap].get();
}

template <class Piece>
void output(const PointRows& points, int64_t channels, const Epilogue& epilogue, const LinePlace& place, float* image) {
  const Floats low = splat(epilogue.low), high = splat(epilogue.high);
  const float *const bias = epilogue.bias, *const residual = epilogue.residual;
  const int64_t stride = place.stride, point_stride = points.point_stride;
  const float* row = points.data;
  for (int64_t first = 0; first < place.inside.end; first += kLineTile, row += points.pitch) {
    const int64_t start = place.start + first * stride, pixels = place.inside.end - first;
    for_each_vector(channels, [&](int64_t channel, auto lanes) COTAN_INLINE {
      const auto read = [&](int point) COTAN_INLINE { return load(row + point * point_stride + channel); };
      const Line<kLineTile> y =
          Piece::output(line_of<Piece::kSize>(read), bias ? load(bias + channel, lanes) : zeros());
      COTAN_UNROLL
      for (int pixel = 0; pixel < kLineTile; ++pixel) {
        if (pixel >= pixels) break;
        const int64_t at = start + pixel * stride + channel;
        const Floats value = residual ? y[pixel] + load(residual + at, lanes) : y[pixel];
        store(at_most(at_least(value, low), high), image + at, lanes);
      }
    });
  }
}

template <int Taps>
constexpr LineTransforms kTransforms{.taps = Taps,
                                     .points = Piece<Taps>::kSize,
                                     .measure = measure,
                                     .input = input<Piece<Taps>>,
                                     .filter = filter<Taps>,
                                     .output = output<Piece<Taps>>};

const LineTransforms& table(int64_t taps) {
  return taps == 3 ? kTransforms<3> : taps == 4 ? kTransforms<4> : kTransforms<5>;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const LineTransforms& line_transforms(Isa isa, int64_t taps) { return COTAN_DISPATCH(isa, table)(taps); }

}  // namespace cotan::cpu
#endif

// Max pooling and window sums, with the channels across the lanes of a vector.
#include "backends/cpu/kernels/pooling.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/pooling.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// Vectors of channels that share one walk over a window.
constexpr int kVectorsAtOnce = 4;

/// The input pixels under one window: along each axis, `count` of them, `step` apart.
struct Footprint {
  int64_t first;
  std::array<int64_t, 3> count, step;
};

/// Folds one window for `Vectors` vectors of channels. A Fold has `add(value, pixel)` and `write(offset, lanes)`.
template <int Vectors, class Fold, class Lanes>
HWY_INLINE void fold_window(const Fold& empty, const Footprint& under, const float* x, int64_t channels, int64_t at,
                            Lanes lanes) {
  Fold folds[Vectors];
  COTAN_UNROLL
  for (Fold& fold : folds) fold = empty;
  for (int64_t plane = 0; plane < under.count[0]; ++plane) {
    for (int64_t row = 0; row < under.count[1]; ++row) {
      int64_t pixel = under.first + plane * under.step[0] + row * under.step[1];
      for (int64_t tap = 0; tap < under.count[2]; ++tap, pixel += under.step[2]) {
        COTAN_UNROLL
        for (int i = 0; i < Vectors; ++i) folds[i].add(load(x + pixel * channels + i * kLanes, lanes), pixel);
      }
    }
  }
  COTAN_UNROLL
  for (int i = 0; i < Vectors; ++i) folds[i].write(at + i * kLanes, lanes);
}

template <class Fold>
void fold_lines(const Fold& empty, const PoolShape& shape, const float* x, int64_t begin, int64_t end) {
  const auto& [depth, height, width] = shape.window;
  const int64_t channels = shape.channels, strides[] = {height.input * width.input, width.input, 1};
  Footprint under;
  const auto place = [&](int i, int64_t output) {
    const WindowAxis& axis = shape.window[i];
    const int64_t start = output * axis.stride - axis.pad_before;
    const Interval taps = steps_inside(start, axis.dilation, axis.kernel, axis.input);
    under.count[i] = taps.end - taps.begin;
    under.step[i] = axis.dilation * strides[i];
    return (start + taps.begin * axis.dilation) * strides[i];
  };
  for (int64_t line = begin; line < end; ++line) {
    const float* image = x + line / (depth.output * height.output) * input_pixels(shape.window) * channels;
    const int64_t line_start = place(0, line / height.output % depth.output) + place(1, line % height.output);
    for (int64_t column = 0; column < width.output; ++column) {
      under.first = line_start + place(2, column);
      const int64_t at = (line * width.output + column) * channels;
      int64_t done = 0;
      for (; done + kVectorsAtOnce * kLanes <= channels; done += kVectorsAtOnce * kLanes)
        fold_window<kVectorsAtOnce>(empty, under, image + done, channels, at + done, AllLanes{});
      for_each_vector(channels - done, [&](int64_t c, auto lanes) COTAN_INLINE {
        fold_window<1>(empty, under, image + done + c, channels, at + done + c, lanes);
      });
    }
  }
}

struct Sum {
  Floats sum;
  float scale;
  float* y;
  HWY_INLINE void add(Floats value, int64_t) { sum += value; }
  HWY_INLINE void write(int64_t at, auto lanes) const { store(sum * splat(scale), y + at, lanes); }
};

struct Maximum {
  Floats best;
  float* y;
  HWY_INLINE void add(Floats value, int64_t) { best = hn::IfThenElse(hn::IsNaN(value), value, at_least(best, value)); }
  HWY_INLINE void write(int64_t at, auto lanes) const { store(best, y + at, lanes); }
};

/// Compares through integer keys that order the numbers as floats do, with all NaNs equal and above them.
struct Winner {
  Floats best;
  Ints best_key, index;
  float* y;
  int32_t* winners;
  HWY_INLINE void add(Floats value, int64_t pixel) {
    const Ints size = hn::BitCast(kInts, hn::Abs(value));
    const Ints signed_size = hn::IfThenElse(hn::RebindMask(kInts, value < zeros()), hn::Neg(size), size);
    const Ints key = hn::Min(signed_size, hn::Set(kInts, 0x7f800001));
    const auto wins = key > best_key;
    best_key = hn::Max(key, best_key);
    best = hn::IfThenElse(hn::RebindMask(kFloats, wins), value, best);
    index = hn::IfThenElse(wins, hn::Set(kInts, static_cast<int32_t>(pixel)), index);
  }
  HWY_INLINE void write(int64_t at, auto lanes) const {
    store(best, y + at, lanes);
    store(index, winners + at, lanes);
  }
};

void max_pool_lines(const PoolShape& shape, const float* x, float* y, int32_t* winners, int64_t begin, int64_t end) {
  if (!winners) return fold_lines(Maximum{splat(-kInfinity), y}, shape, x, begin, end);
  fold_lines(Winner{splat(-kInfinity), hn::Set(kInts, INT32_MIN), hn::Set(kInts, -1), y, winners}, shape, x, begin,
             end);
}

void window_sum_lines(const PoolShape& shape, const float* x, float scale, float* y, int64_t begin, int64_t end) {
  fold_lines(Sum{zeros(), scale, y}, shape, x, begin, end);
}

/// The outputs along an axis whose windows span an input position. With dilation, some of them skip it.
Interval outputs_over(const WindowAxis& axis, int64_t input) {
  return steps_inside(input + axis.pad_before, -axis.stride, axis.output, (axis.kernel - 1) * axis.dilation + 1);
}

/// Each line of dx gathers from the windows over it, so that no two threads write the same element.
void max_pool_backward_lines(const PoolShape& shape, const float* dy, const int32_t* winners, float* dx, int64_t begin,
                             int64_t end) {
  const WindowAxis &depth = shape.window[0], &height = shape.window[1], &width = shape.window[2];
  const int64_t channels = shape.channels, lines = depth.input * height.input;
  const bool abuts = width.kernel == width.stride && width.dilation == 1 && width.pad_before == 0;
  for (int64_t line = begin; line < end; ++line) {
    float* gradients = dx + line * width.input * channels;
    const Interval planes = outputs_over(depth, line % lines / height.input),
                   rows = outputs_over(height, line % height.input);
    // Where windows lie edge to edge, each element is written once, and need not be cleared first.
    const bool is_tiled = abuts && planes.end - planes.begin == 1 && rows.end - rows.begin == 1;
    const int64_t covered = is_tiled ? std::min(width.input, width.output * width.stride) : 0;
    std::fill(gradients + covered * channels, gradients + width.input * channels, 0.f);
    const int64_t first_pixel = line % lines * width.input;
    const auto add_windows = [&](int64_t output_line) HWY_ATTR {
      for (int64_t column = 0; column < width.output; ++column) {
        const int64_t from = (output_line * width.output + column) * channels;
        const int64_t start = column * width.stride - width.pad_before;
        const Interval taps = steps_inside(start, width.dilation, width.kernel, width.input);
        for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
          const int64_t x = start + tap * width.dilation;
          const Ints pixel = hn::Set(kInts, static_cast<int32_t>(first_pixel + x));
          float* to = gradients + x * channels;
          for_each_vector(channels, [&](int64_t c, auto lanes) COTAN_INLINE {
            const auto won = hn::RebindMask(kFloats, load(winners + from + c, lanes) == pixel);
            const Floats share = hn::IfThenElseZero(won, load(dy + from + c, lanes));
            store(is_tiled ? share : load(to + c, lanes) + share, to + c, lanes);
          });
        }
      }
    };
    for (int64_t plane = planes.begin; plane < planes.end; ++plane)
      for (int64_t row = rows.begin; row < rows.end; ++row)
        add_windows((line / lines * depth.output + plane) * height.output + row);
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

void in_parallel(const PoolShape& shape, int64_t lines_per_image, int threads,
                 FunctionRef<void(int64_t begin, int64_t end, int worker)> body) {
  constexpr double kCyclesPerElement = 0.25;
  const auto elements = static_cast<double>(output_pixels(shape.window) * kernel_taps(shape.window) * shape.channels);
  if (lines_per_image > 0)
    parallel_ranges(threads, shape.batch * lines_per_image, kCyclesPerElement * elements / lines_per_image, body);
}

}  // namespace

void max_pool(const PoolShape& shape, const float* x, float* y, int32_t* winners, int threads) {
  in_parallel(shape, shape.window[0].output * shape.window[1].output, threads, [&](int64_t begin, int64_t end, int) {
    COTAN_DISPATCH(active_isa(), max_pool_lines)(shape, x, y, winners, begin, end);
  });
}

void max_pool_backward(const PoolShape& shape, const float* dy, const int32_t* winners, float* dx, int threads) {
  in_parallel(shape, shape.window[0].input * shape.window[1].input, threads, [&](int64_t begin, int64_t end, int) {
    COTAN_DISPATCH(active_isa(), max_pool_backward_lines)(shape, dy, winners, dx, begin, end);
  });
}

void window_sum(const PoolShape& shape, const float* x, float scale, float* y, int threads) {
  in_parallel(shape, shape.window[0].output * shape.window[1].output, threads, [&](int64_t begin, int64_t end, int) {
    COTAN_DISPATCH(active_isa(), window_sum_lines)(shape, x, scale, y, begin, end);
  });
}

}  // namespace cotan::cpu
#endif

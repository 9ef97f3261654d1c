// Correlates each line of dy with the lines of x under it, with the channels across the lanes of a vector.
#include "backends/cpu/kernels/depthwise_gradient.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/product.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/depthwise_gradient.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// A line of x and one of dy, and the sums of the row of taps that joins them.
struct Lines {
  const float *x, *dy;
  float* sums;
  int64_t channels, pitch;
  const float* ahead;  // a later line of x, to prefetch
};

/// For any window: a tap at a time, for the channels from `first` on.
void correlate_any(const Lines& lines, const WindowAxis& width, int64_t first) {
  const int64_t channels = lines.channels;
  for (int64_t tap = 0; tap < width.kernel; ++tap) {
    const int64_t left = tap * width.dilation - width.pad_before;
    const Interval pixels = steps_inside(left, width.stride, width.output, width.input);
    for_each_vector(channels - first, [&](int64_t index, auto lanes) COTAN_INLINE {
      const int64_t channel = first + index;
      const auto add = [&](Floats sum, int64_t pixel) COTAN_INLINE {
        return hn::MulAdd(load(lines.x + (left + pixel * width.stride) * channels + channel, lanes),
                          load(lines.dy + pixel * channels + channel, lanes), sum);
      };
      float* const sum = lines.sums + tap * lines.pitch + channel;
      Floats even = zeros(), odd = zeros();
      int64_t pixel = pixels.begin;
      for (; pixel + 1 < pixels.end; pixel += 2) even = add(even, pixel), odd = add(odd, pixel + 1);
      if (pixel < pixels.end) even = add(even, pixel);
      store(load(sum) + (even + odd), sum);
    });
  }
}

/// For `Taps` adjacent taps and `Pixels` pixels of dy from `pixel` on, so that one load of x serves all that meet it.
/// It takes only whole vectors of channels.
template <int Taps, int Step, int Pixels>
HWY_NOINLINE void correlate_run(const Lines lines, const WindowAxis& width, int64_t pixel) {
  constexpr int kSpan = (Pixels - 1) * Step + Taps;
  const int64_t first = pixel * Step - width.pad_before, channels = lines.channels;
  const Interval inside = steps_inside(first, 1, kSpan, width.input);
  const uint32_t exists = (1U << inside.end) - (1U << inside.begin);
  for (int64_t channel = 0; channel + kLanes <= channels; channel += kLanes) {
    COTAN_UNROLL
    for (size_t at = 0; at < Pixels * Step * kLanes; at += kCacheLineBytes / sizeof(float))
      __builtin_prefetch(lines.ahead + Step * (pixel * channels + channel * Pixels) + at, 0, 2);
    Floats dy[Pixels], sums[Taps];
    const float* from = lines.dy + pixel * channels + channel;
    COTAN_UNROLL
    for (Floats& value : dy) value = load(from), keep_in_register(from += channels);
    COTAN_UNROLL
    for (Floats& sum : sums) sum = zeros();
    from = lines.x + first * channels + channel;
    COTAN_UNROLL
    for (int at = 0; at < kSpan; ++at, keep_in_register(from += channels)) {
      if ((exists >> at & 1) == 0) continue;
      const Floats x = load(from);
      COTAN_UNROLL
      for (int tap = at % Step; tap < Taps; tap += Step)
        if (tap <= at && (at - tap) / Step < Pixels) accumulate(sums[tap], x, dy[(at - tap) / Step]);
    }
    float* to = lines.sums + channel;
    COTAN_UNROLL
    for (const Floats sum : sums) store(sum + load(to), to), keep_in_register(to += lines.pitch);
  }
}

/// Eight pixels and seven sums fill 16 registers. Sides are most often multiples of eight, or else of seven.
template <int Taps, int Step>
void correlate_sliding(const Lines& lines, const WindowAxis& width) {
  for (int64_t pixel = 0; pixel < width.output;) {
    const int64_t left = width.output - pixel;
    if (left % 7 == 0)
      correlate_run<Taps, Step, 7>(lines, width, pixel), pixel += 7;
    else if (left >= 8)
      correlate_run<Taps, Step, 8>(lines, width, pixel), pixel += 8;
    else if (left >= 2)
      correlate_run<Taps, Step, 2>(lines, width, pixel), pixel += 2;
    else
      correlate_run<Taps, Step, 1>(lines, width, pixel), pixel += 1;
  }
  if (lines.channels % kLanes != 0) correlate_any(lines, width, lines.channels / kLanes * kLanes);
}

auto correlator_for(const WindowAxis& width) -> decltype(&correlate_sliding<3, 1>) {
  const auto is = [&](int taps, int step) {
    return width.kernel == taps && width.stride == step && width.dilation == 1;
  };
  if (is(3, 1)) return correlate_sliding<3, 1>;
  if (is(3, 2)) return correlate_sliding<3, 2>;
  if (is(5, 1)) return correlate_sliding<5, 1>;
  if (is(5, 2)) return correlate_sliding<5, 2>;
  if (is(7, 1)) return correlate_sliding<7, 1>;
  return [](const Lines& lines, const WindowAxis& any) HWY_ATTR { correlate_any(lines, any, 0); };
}

/// Adds some lines of dy, counting through the batch.
void add_lines(const ConvolutionShape& shape, Interval lines, const float* x, const float* dy, float* sums,
               int64_t pitch) {
  const auto& [depth, height, width] = shape.window;
  const int64_t channels = shape.groups, x_line = width.input * channels;
  const auto correlate = correlator_for(width);
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const int64_t image = line / (depth.output * height.output);
    const int64_t front = line / height.output % depth.output * depth.stride - depth.pad_before;
    const int64_t top = line % height.output * height.stride - height.pad_before;
    const Interval planes = steps_inside(front, depth.dilation, depth.kernel, depth.input);
    const Interval rows = steps_inside(top, height.dilation, height.kernel, height.input);
    for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t z = image * depth.input + front + plane * depth.dilation;
        const float* const source = x + (z * height.input + top + row * height.dilation) * x_line;
        correlate({.x = source,
                   .dy = dy + line * width.output * channels,
                   .sums = sums + (plane * height.kernel + row) * width.kernel * pitch,
                   .channels = channels,
                   .pitch = pitch,
                   .ahead = source + height.stride * x_line},
                  width);
      }
    }
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

DepthwiseWeightGradient::DepthwiseWeightGradient(const ConvolutionShape& shape, int threads)
    : shape_(shape),
      pitch_(odd_lines(shape.groups)),
      part_floats_(kernel_taps(shape.window) * pitch_),
      isa_(active_isa()) {
  constexpr double kCyclesPerProduct = 0.125;
  const auto products = static_cast<double>(shape.batch * output_pixels(shape.window) * part_floats_);
  parts_ = useful_threads(threads, kCyclesPerProduct * products);
}

void DepthwiseWeightGradient::run(const float* x, const float* dy, float* dweights, float* scratch) const {
  const int64_t lines = shape_.batch * shape_.window[0].output * shape_.window[1].output;
  const int64_t taps = kernel_taps(shape_.window);
  parallel_for(parts_, parts_, [&](int64_t part, int) {
    float* const sums = scratch + part * part_floats_;
    std::fill_n(sums, part_floats_, 0.F);
    COTAN_DISPATCH(isa_, add_lines)(shape_, part_of({0, lines}, parts_, part), x, dy, sums, pitch_);
  });
  for (int64_t part = 1; part < parts_; ++part)
    for (int64_t at = 0; at < part_floats_; ++at) scratch[at] += scratch[part * part_floats_ + at];
  microkernels(isa_).transpose(scratch, pitch_, taps, shape_.groups, dweights, taps);
}

}  // namespace cotan::cpu
#endif

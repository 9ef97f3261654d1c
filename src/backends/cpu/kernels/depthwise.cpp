// Depthwise convolution, a line of the result at a time. Packed weights are [taps, channels].
#include "backends/cpu/kernels/depthwise.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/product.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/depthwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// Each weight is loaded once for this many pixels, whose sums are enough to hide the latency of a multiply-add.
constexpr int kPixelsAtOnce = 7;

Interval taps_inside(const AxisSweep& axis, int64_t position) {
  return steps_inside(axis.source_first + position * axis.source_step, axis.tap_step, axis.taps, axis.source_size);
}

/// One line of a sweep's result. The pointers are to its first pixel, and to the first taps that lie inside the source.
struct Line {
  const float *source, *weights, *residual;
  float* result;
  int64_t channels, planes, rows;
  std::array<int64_t, 3> tap_stride, weight_stride;
  int64_t source_stride, result_stride;
};

/// Rows that no earlier line touched come from memory, in an order that the hardware cannot foresee. So each vector of
/// channels fetches its share of the next `Pixels` pixels of such a row.
template <int Pixels>
HWY_INLINE void prefetch_share(const float* pixels, int64_t channel) {
  COTAN_UNROLL
  for (size_t at = 0; at < Pixels * kLanes; at += kCacheLineBytes / sizeof(float))
    __builtin_prefetch(pixels + channel * Pixels + at, 0, 2);
}

/// Computes `Pixels` results from `x` on, for all channels. `add_row(sums, source, weights, lanes)` adds one row of
/// taps. `Step` is the stride, where that is known and the next pixels are to be prefetched.
template <int Pixels, int Step = 0, class AddRow>
HWY_INLINE void convolve_pixels(const Line& given, const Epilogue& epilogue, int64_t x, const AddRow& add_row) {
  const Line line = given;  // a copy cannot alias the stores
  const Floats low = splat(epilogue.low), high = splat(epilogue.high);
  const float* next = line.source + (line.rows - 1) * line.tap_stride[1] + (x + Pixels) * line.source_stride;
  for_each_vector(line.channels, [&](int64_t channel, auto lanes) COTAN_INLINE {
    if constexpr (Step > 0) {
      COTAN_UNROLL
      for (int row = 0; row < Step; ++row) prefetch_share<Pixels * Step>(next - row * line.tap_stride[1], channel);
      prefetch_share<Pixels>(line.result + (x + Pixels) * line.result_stride, channel);
    }
    Floats sums[Pixels];
    const Floats bias = epilogue.bias ? load(epilogue.bias + channel, lanes) : zeros();
    COTAN_UNROLL
    for (Floats& sum : sums) sum = bias;
    for (int64_t plane = 0; plane < line.planes; ++plane) {
      const float* source = line.source + plane * line.tap_stride[0] + x * line.source_stride + channel;
      const float* weights = line.weights + plane * line.weight_stride[0] + channel;
      for (int64_t row = 0; row < line.rows; ++row, source += line.tap_stride[1], weights += line.weight_stride[1])
        add_row(sums, source, weights, lanes);
    }
    const int64_t at = x * line.result_stride + channel;
    if (line.residual) {
      COTAN_UNROLL
      for (int i = 0; i < Pixels; ++i) sums[i] += load(line.residual + at + i * line.result_stride, lanes);
    }
    float* result = line.result + at;
    COTAN_UNROLL
    for (const Floats sum : sums) {
      store(at_most(at_least(sum, low), high), result, lanes);
      keep_in_register(result += line.result_stride);
    }
  });
}

/// For any window. All the pixels have the same `taps` inside the source.
template <int Pixels>
void convolve_any(const Line& line, const Epilogue& epilogue, int64_t x, Interval taps) {
  const int64_t tap_stride = line.tap_stride[2], weight_stride = line.weight_stride[2], stride = line.source_stride;
  convolve_pixels<Pixels>(line, epilogue, x,
                          [&](auto& sums, const float* source, const float* weights, auto lanes) COTAN_INLINE {
                            for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
                              const Floats weight = load(weights + tap * weight_stride, lanes);
                              const float* pixel = source + tap * tap_stride;
                              COTAN_UNROLL
                              for (Floats& sum : sums) {
                                accumulate(sum, load(pixel, lanes), weight);
                                keep_in_register(pixel += stride);
                              }
                            }
                          });
}

/// For `Taps` adjacent taps, which lets one load of a source pixel serve them all. Of the source pixels under these
/// results, only those `inside` exist, and they include all but the outer Taps / 2 at each end.
template <int Taps, int Step>
void convolve_sliding(const Line& line, const Epilogue& epilogue, int64_t x, Interval inside) {
  constexpr int kSpan = (kPixelsAtOnce - 1) * Step + Taps;
  const int64_t stride = line.channels, weight_stride = line.weight_stride[2];
  convolve_pixels<kPixelsAtOnce, Step>(
      line, epilogue, x, [&](auto& sums, const float* source, const float* weights, auto lanes) COTAN_INLINE {
        Floats row[Taps];
        COTAN_UNROLL
        for (int tap = 0; tap < Taps; ++tap) row[tap] = load(weights + tap * weight_stride, lanes);
        COTAN_UNROLL
        for (int at = 0; at < kSpan; ++at, keep_in_register(source += stride)) {
          if ((at < Taps / 2 && at < inside.begin) || (at >= kSpan - Taps / 2 && at >= inside.end)) continue;
          const Floats value = load(source, lanes);
          COTAN_UNROLL
          for (int tap = at % Step; tap < Taps; tap += Step)
            if (tap <= at && (at - tap) / Step < kPixelsAtOnce) accumulate(sums[(at - tap) / Step], value, row[tap]);
        }
      });
}

/// Null unless the window is one of the usual ones.
auto sliding_kernel(const AxisSweep& width) -> decltype(&convolve_sliding<3, 1>) {
  const auto is = [&](int taps, int step) {
    return width.taps == taps && width.source_step == step && width.tap_step == 1;
  };
  if (is(3, 1)) return convolve_sliding<3, 1>;
  if (is(3, 2)) return convolve_sliding<3, 2>;
  if (is(5, 1)) return convolve_sliding<5, 1>;
  if (is(7, 1)) return convolve_sliding<7, 1>;
  return nullptr;
}

/// Covers a line with runs of pixels where it can, and single pixels at the edges.
void convolve_pixels_of(const Line& line, const AxisSweep& width, const Epilogue& epilogue) {
  const auto sliding = sliding_kernel(width);
  const int64_t slack = sliding ? width.taps / 2 : 0, last_tap = (width.taps - 1) * width.tap_step;
  const int64_t begin =
      steps_inside(width.source_first + slack, width.source_step, width.count, width.source_size).begin;
  const int64_t end =
      steps_inside(width.source_first + last_tap - slack, width.source_step, width.count, width.source_size).end;
  for (int64_t x = 0; x < width.count;) {
    if (x < begin || x >= end || end - begin < kPixelsAtOnce) {
      convolve_any<1>(line, epilogue, x, taps_inside(width, x));
      x += 1;
      continue;
    }
    x = std::min(x, end - kPixelsAtOnce);  // computing some pixels again beats computing the last ones singly
    const int64_t first = width.source_first + x * width.source_step;
    if (sliding)
      sliding(line, epilogue, x, {-first, width.source_size - first});
    else
      convolve_any<kPixelsAtOnce>(line, epilogue, x, {0, width.taps});
    x += kPixelsAtOnce;
  }
}

/// Computes line `index` of a sweep, counting through the batch.
void convolve_line(const Sweep& sweep, int64_t channels, int64_t index, const float* source, const float* weights,
                   float* result, const Epilogue& epilogue) {
  const auto& [depth, height, width] = sweep;
  const int64_t position[] = {index / height.count % depth.count, index % height.count, 0};
  const Interval taps[] = {taps_inside(depth, position[0]), taps_inside(height, position[1]), {0, 0}};
  Line line{.channels = channels,
            .planes = taps[0].end - taps[0].begin,
            .rows = taps[1].end - taps[1].begin,
            .source_stride = width.source_step * channels,
            .result_stride = width.result_step * channels};
  int64_t source_stride = channels, weight_stride = channels, result_stride = channels, at = 0;
  for (int i = 2; i >= 0; --i) {
    const AxisSweep& axis = sweep[i];
    line.tap_stride[i] = axis.tap_step * source_stride;
    line.weight_stride[i] = axis.weight_step * weight_stride;
    source += (axis.source_first + position[i] * axis.source_step + taps[i].begin * axis.tap_step) * source_stride;
    weights += (axis.weight_first + taps[i].begin * axis.weight_step) * weight_stride;
    at += (axis.result_first + position[i] * axis.result_step) * result_stride;
    source_stride *= axis.source_size, weight_stride *= axis.weight_size, result_stride *= axis.result_size;
  }
  const int64_t image = index / (height.count * depth.count);
  at += image * result_stride;
  line.source = source + image * source_stride, line.weights = weights, line.result = result + at;
  line.residual = epilogue.residual ? epilogue.residual + at : nullptr;
  convolve_pixels_of(line, width, epilogue);
}

/// sums[c] += the sum over `pixels` of x[pixel * x_stride + c] * dy[pixel * channels + c]
void correlate(const float* x, int64_t x_stride, const float* dy, int64_t pixels, int64_t channels, float* sums) {
  for_each_vector(channels, [&](int64_t c, auto lanes) COTAN_INLINE {
    Floats even = zeros(), odd = zeros();
    const auto add = [&](Floats sum, int64_t pixel) COTAN_INLINE {
      return hn::MulAdd(load(x + pixel * x_stride + c, lanes), load(dy + pixel * channels + c, lanes), sum);
    };
    for (int64_t pixel = 0; pixel + 1 < pixels; pixel += 2) even = add(even, pixel), odd = add(odd, pixel + 1);
    if (pixels % 2 != 0) even = add(even, pixels - 1);
    store(load(sums + c, lanes) + (even + odd), sums + c, lanes);
  });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

constexpr double kCyclesPerProduct = 0.125;

int64_t output_lines(const ConvolutionShape& shape) {
  return shape.batch * shape.window[0].output * shape.window[1].output;
}

}  // namespace

Depthwise::Depthwise(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads)
    : shape_(shape),
      sweeps_(sweeps_of(shape.window, pass)),
      weights_are_packed_(weights_are_packed),
      threads_(threads),
      isa_(active_isa()) {
  for (Sweep& sweep : sweeps_) {
    AxisSweep& width = sweep[2];
    if (width.tap_step > 0) continue;  // otherwise take the taps last to first, so that they go up the source
    width.source_first += (width.taps - 1) * width.tap_step, width.tap_step *= -1;
    width.weight_first += (width.taps - 1) * width.weight_step, width.weight_step *= -1;
  }
}

void Depthwise::pack_weights(const void* weights, float* packed) const {
  const int64_t taps = kernel_taps(shape_.window);
  microkernels(isa_).transpose(static_cast<const float*>(weights), taps, shape_.groups, taps, packed, shape_.groups);
}

void Depthwise::unpack_weights(const float* packed, void* weights) const {
  const int64_t taps = kernel_taps(shape_.window);
  microkernels(isa_).transpose(packed, shape_.groups, taps, shape_.groups, static_cast<float*>(weights), taps);
}

void Depthwise::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                    float* scratch) const {
  if (!weights_are_packed_) {
    pack_weights(weights, scratch);
    weights = scratch;
  }
  const auto convolve_line = COTAN_DISPATCH(isa_, convolve_line);
  const int64_t channels = shape_.groups;
  const bool is_interleaved = sweeps_.size() > 1;
  for (const Sweep& sweep : sweeps_) {
    const auto& [depth, height, width] = sweep;
    const int64_t pixels = width.count, lines = pixels == 0 ? 0 : shape_.batch * depth.count * height.count;
    const double cycles =
        kCyclesPerProduct * static_cast<double>(pixels * channels * (depth.taps * height.taps * width.taps + 2));
    parallel_ranges(threads_, lines, cycles, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t line = begin; line < end; ++line) {
        convolve_line(sweep, channels, line, source, weights, result, epilogue);
        if (epilogue.on_block && !is_interleaved) epilogue.on_block({line * pixels, pixels, 0, channels}, worker);
      }
    });
  }
  if (is_interleaved) visit_all_rows(epilogue, shape_.batch * input_pixels(shape_.window), channels, threads_);
}

DepthwiseWeightGradient::DepthwiseWeightGradient(const ConvolutionShape& shape, int threads)
    : shape_(shape), part_floats_(whole_lines(kernel_taps(shape.window) * shape.groups)), isa_(active_isa()) {
  const auto products = static_cast<double>(shape.batch * output_pixels(shape.window) * part_floats_);
  parts_ = useful_threads(threads, kCyclesPerProduct * products);
}

void DepthwiseWeightGradient::run(const float* x, const float* dy, float* dweights, float* scratch) const {
  const WindowAxis &depth = shape_.window[0], &height = shape_.window[1], &width = shape_.window[2];
  const int64_t channels = shape_.groups, taps = kernel_taps(shape_.window), lines = output_lines(shape_);
  const auto correlate = COTAN_DISPATCH(isa_, correlate);
  const auto add_line = [&](int64_t line, float* sums) {
    const int64_t image = line / (depth.output * height.output);
    for (int64_t tap = 0; tap < taps; ++tap, sums += channels) {
      const int64_t z = line / height.output % depth.output * depth.stride - depth.pad_before +
                        tap / (height.kernel * width.kernel) * depth.dilation;
      const int64_t y = line % height.output * height.stride - height.pad_before +
                        tap / width.kernel % height.kernel * height.dilation;
      if (z < 0 || z >= depth.input || y < 0 || y >= height.input) continue;
      const int64_t left = tap % width.kernel * width.dilation - width.pad_before;
      const auto [begin, end] = steps_inside(left, width.stride, width.output, width.input);
      const int64_t pixel = ((image * depth.input + z) * height.input + y) * width.input + left + begin * width.stride;
      correlate(x + pixel * channels, width.stride * channels, dy + (line * width.output + begin) * channels,
                end - begin, channels, sums);
    }
  };
  parallel_for(parts_, parts_, [&](int64_t part, int) {
    float* sums = scratch + part * part_floats_;
    std::fill_n(sums, part_floats_, 0.f);
    for (int64_t line = part_start(lines, parts_, part); line < part_start(lines, parts_, part + 1); ++line)
      add_line(line, sums);
  });
  for (int64_t part = 1; part < parts_; ++part)
    for (int64_t at = 0; at < part_floats_; ++at) scratch[at] += scratch[part * part_floats_ + at];
  microkernels(isa_).transpose(scratch, channels, taps, channels, dweights, taps);
}

}  // namespace cotan::cpu
#endif

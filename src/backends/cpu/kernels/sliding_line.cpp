// The register tiles of depthwise and narrowly grouped convolution, and how a line is cut into them.
#include "backends/cpu/kernels/sliding_line.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/sliding_line.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// Each weight is loaded once for this many pixels, whose sums nearly hide the latency of a multiply-add. Most images
// are a multiple of it wide.
constexpr int kUsualPixels = 7;
// Other lines are cut into runs of up to this many, which with seven taps fill 16 registers.
constexpr int kMostPixels = 8;

// Each of the next three reads, for a vector of channels, one member of each lane's group.

/// The group is the lane itself.
struct OwnLane {
  static HWY_INLINE int64_t members(int64_t /*group*/) { return 1; }
  HWY_INLINE OwnLane(int64_t /*group*/, int64_t channel) : offset(channel) {}
  HWY_INLINE Floats read(const float* from, auto lanes) const { return load(from, lanes); }
  HWY_INLINE void advance() {}
  int64_t offset;
};

/// The vector lies within one group.
struct WholeVector {
  static HWY_INLINE int64_t members(int64_t group) { return group; }
  HWY_INLINE WholeVector(int64_t group, int64_t channel) : offset(channel - channel % group) {}
  HWY_INLINE Floats read(const float* from, auto /*lanes*/) const { return splat(*from); }
  HWY_INLINE void advance() { ++offset; }
  int64_t offset;
};

/// The vector holds several groups. Up to 8 lanes each lies within 128 bits, where shuffles of bytes are the quickest.
struct SharedVector {
  static constexpr bool kShufflesBytes = kLanes <= 8;
  static constexpr int32_t kFirstLaneBytes = 0x03020100, kNextLaneBytes = 0x04040404;

  static HWY_INLINE int64_t members(int64_t group) { return group; }
  HWY_INLINE SharedVector(int64_t group, int64_t channel)
      : offset(channel), indices(hn::Iota(kInts, 0) & hn::Set(kInts, static_cast<int32_t>(-group))) {
    if constexpr (kShufflesBytes)
      indices = (indices & hn::Set(kInts, 3)) * hn::Set(kInts, kNextLaneBytes) + hn::Set(kInts, kFirstLaneBytes);
  }
  HWY_INLINE Floats read(const float* from, auto lanes) const {
    if constexpr (kShufflesBytes)
      return hn::BitCast(kFloats, hn::TableLookupBytes(hn::BitCast(kInts, load(from, lanes)), indices));
    else
      return hn::TableLookupLanes(load(from, lanes), hn::IndicesFromVec(kFloats, indices));
  }
  HWY_INLINE void advance() { indices += hn::Set(kInts, kShufflesBytes ? kNextLaneBytes : 1); }
  int64_t offset;
  Ints indices;
};

/// Rows that no earlier line touched come from memory, in an order that the hardware cannot foresee. So each vector of
/// channels fetches its share of the next `Pixels` pixels of such a row.
template <int Pixels>
HWY_INLINE void prefetch_share(const float* pixels, int64_t channel) {
  COTAN_UNROLL
  for (size_t at = 0; at < Pixels * kLanes; at += kCacheLineBytes / sizeof(float))
    __builtin_prefetch(pixels + channel * Pixels + at, 0, 2);
}

/// Writes `count` pixels' sums, from offset `at` of the line on.
template <int Pixels>
HWY_INLINE void finish(const SlidingLine& line, Floats (&sums)[Pixels], int64_t count, int64_t at, int64_t stride) {
  if (line.residual) {
    const float* residual = line.residual + at;
    COTAN_UNROLL
    for (int pixel = 0; pixel < Pixels; ++pixel, keep_in_register(residual += stride))
      if (pixel < count) sums[pixel] += load(residual);
  }
  const Floats low = splat(line.low), high = splat(line.high);
  float* result = line.result + at;
  COTAN_UNROLL
  for (int pixel = 0; pixel < Pixels; ++pixel, keep_in_register(result += stride))
    if (pixel < count) store(at_most(at_least(sums[pixel], low), high), result);
}

/// Finishes the last vector of channels, if it is not full, from sums in memory.
HWY_NOINLINE void finish_ragged(const SlidingLine& line, const float* sums, int64_t count, int64_t at, int64_t stride) {
  const int64_t lanes = line.channels % kLanes;
  for (int64_t pixel = 0; pixel < count; ++pixel, at += stride) {
    Floats sum = load(sums + pixel * kLanes);
    if (line.residual) sum += load(line.residual + at, lanes);
    store(at_most(at_least(sum, splat(line.low)), splat(line.high)), line.result + at, lanes);
  }
}

/// Computes up to `Pixels` results from `x` on, for all channels. `add_row(sums, source, weights, read, lanes)` adds
/// one row of taps. `Step` is the stride, where that is known.
template <int Pixels, int Step, class Reader, class AddRow>
HWY_INLINE void convolve_pixels(const SlidingLine& given, const AxisSweep& width, int64_t x, int64_t count,
                                const AddRow& add_row) {
  const SlidingLine line = given;  // a copy cannot alias the stores
  const int64_t first_source = (width.source_first + x * width.source_step) * line.source_pitch;
  const int64_t first_result = (width.result_first + x * width.result_step) * line.result_pitch;
  const int64_t result_stride = width.result_step * line.result_pitch, members = Reader::members(line.group);
  const float* const first_weights = line.weights + width.weight_first * kLanes;
  const bool prefetches = line.is_streamed && std::ssize(line.rows) >= Step;
  for_each_vector(line.channels, [&](int64_t channel, auto lanes) COTAN_INLINE {
    if (Step > 0 && prefetches) {
      COTAN_UNROLL
      for (int row = 1; row <= Step; ++row)
        prefetch_share<Pixels * Step>(line.rows.end()[-row].source + first_source + count * Step * line.source_pitch,
                                      channel);
      const float* const next = line.result + first_result + count * result_stride;
      if (width.result_step == 1) {
        prefetch_share<Pixels>(next, channel);
      } else if (width.result_first == 0) {  // the first phase of a stride fetches for the second too
        prefetch_share<2 * Pixels>(next, channel);
      }
    }
    Floats sums[Pixels];
    const Floats bias = line.bias ? load(line.bias + channel, lanes) : zeros();
    COTAN_UNROLL
    for (Floats& sum : sums) sum = bias;
    Reader reader(line.group, channel);
    const float* weights = first_weights + channel * members * line.taps;
    for (int64_t member = 0; member < members; ++member, reader.advance(), weights += line.taps * kLanes)
      for (const TapRow& row : line.rows)
        add_row(sums, row.source + first_source + reader.offset, weights + row.first_tap * kLanes, reader, lanes);
    if constexpr (std::is_same_v<decltype(lanes), AllLanes>) {
      finish<Pixels>(line, sums, count, first_result + channel, result_stride);
    } else {
      float spilled[Pixels][kLanes];
      COTAN_UNROLL
      for (int pixel = 0; pixel < Pixels; ++pixel) store(sums[pixel], spilled[pixel]);
      finish_ragged(given, spilled[0], count, first_result + channel, result_stride);
    }
  });
}

/// For `Taps` adjacent taps. A bit of `present` is set for each source pixel under these results that exists. The usual
/// tile has all its results, and lacks at most Taps / 2 source pixels at each end.
template <int Taps, int Step, class Reader, bool IsUsual>
HWY_NOINLINE void slide(const SlidingLine& line, const AxisSweep& width, int64_t x, int64_t count, uint32_t present) {
  constexpr int kPixels = IsUsual ? kUsualPixels : kMostPixels, kSpan = (kPixels - 1) * Step + Taps;
  const int64_t pitch = line.source_pitch, weight_stride = width.weight_step * kLanes;
  const auto add_row = [&](auto& sums, const float* source, const float* weights, const Reader& reader, auto lanes)
                           COTAN_INLINE {
                             Floats row[Taps];
                             COTAN_UNROLL
                             for (int tap = 0; tap < Taps; ++tap) row[tap] = load(weights + tap * weight_stride);
                             COTAN_UNROLL
                             for (int at = 0; at < kSpan; ++at) {
                               if (at > 0 && at % 2 == 0) keep_in_register(source += 2 * pitch);
                               const bool may_lack = !IsUsual || at < Taps / 2 || at >= kSpan - Taps / 2;
                               if (may_lack && !(present >> at & 1)) continue;
                               const Floats value = reader.read(source + at % 2 * pitch, lanes);
                               COTAN_UNROLL
                               for (int tap = at % Step; tap < Taps; tap += Step)
                                 if (tap <= at && (at - tap) / Step < kPixels)
                                   accumulate(sums[(at - tap) / Step], value, row[tap]);
                             }
                           };
  convolve_pixels<kPixels, Step, Reader>(line, width, x, IsUsual ? kPixels : count, add_row);
}

template <int Taps, int Step, class Reader>
void slide_along(const SlidingLine& line, const AxisSweep& width) {
  const bool is_usual_width = width.count % kUsualPixels == 0;
  for (int64_t x = 0, count = 0; x < width.count; x += count) {
    const int64_t left = width.count - x;
    count = is_usual_width ? kUsualPixels : ceil_div(left, ceil_div(left, kMostPixels));
    const int64_t span = (count - 1) * Step + Taps;
    const Interval inside = steps_inside(width.source_first + x * Step, 1, span, width.source_size);
    const uint32_t present = (1U << inside.end) - (1U << inside.begin);
    if (count == kUsualPixels && inside.begin <= Taps / 2 && inside.end >= span - Taps / 2)
      slide<Taps, Step, Reader, true>(line, width, x, count, present);
    else
      slide<Taps, Step, Reader, false>(line, width, x, count, present);
  }
}

/// For any depthwise window. All the pixels have the same `taps` inside the source.
template <int Pixels>
HWY_NOINLINE void convolve_any(const SlidingLine& line, const AxisSweep& width, int64_t x, Interval taps) {
  const int64_t tap_stride = width.tap_step * line.source_pitch, stride = width.source_step * line.source_pitch;
  const int64_t weight_stride = width.weight_step * kLanes;
  const auto add_row = [&](auto& sums, const float* source, const float* weights, const OwnLane&, auto lanes)
                           COTAN_INLINE {
                             for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
                               const Floats weight = load(weights + tap * weight_stride);
                               const float* pixel = source + tap * tap_stride;
                               COTAN_UNROLL
                               for (Floats& sum : sums) {
                                 accumulate(sum, load(pixel, lanes), weight);
                                 keep_in_register(pixel += stride);
                               }
                             }
                           };
  convolve_pixels<Pixels, 0, OwnLane>(line, width, x, Pixels, add_row);
}

/// Covers a line with runs of pixels where it can, and single pixels at the edges.
void convolve_any_line(const SlidingLine& line, const AxisSweep& width) {
  const auto results_inside = [&](int64_t tap) {
    return steps_inside(width.source_first + tap * width.tap_step, width.source_step, width.count, width.source_size);
  };
  const int64_t begin = results_inside(0).begin, end = results_inside(width.taps - 1).end;
  for (int64_t x = 0; x < width.count;) {
    if (x < begin || x >= end || end - begin < kUsualPixels) {
      const int64_t first = width.source_first + x * width.source_step;
      convolve_any<1>(line, width, x, steps_inside(first, width.tap_step, width.taps, width.source_size));
      x += 1;
    } else {
      x = std::min(x, end - kUsualPixels);  // computing some pixels again beats computing the last ones singly
      convolve_any<kUsualPixels>(line, width, x, {0, width.taps});
      x += kUsualPixels;
    }
  }
}

bool has_window(const AxisSweep& width, int taps, int step) {
  return width.taps == taps && width.source_step == step && width.tap_step == 1;
}

template <class Reader>
LineKernel kernel_for_three_taps(const AxisSweep& width) {
  if (has_window(width, 3, 1)) return slide_along<3, 1, Reader>;
  if (has_window(width, 3, 2)) return slide_along<3, 2, Reader>;
  return nullptr;
}

LineKernel choose_kernel(int64_t group, const AxisSweep& width) {
  if (group % kLanes == 0) return kernel_for_three_taps<WholeVector>(width);
  if (group > 1) return kLanes % group == 0 ? kernel_for_three_taps<SharedVector>(width) : nullptr;
  if (const LineKernel kernel = kernel_for_three_taps<OwnLane>(width)) return kernel;
  // These two are phases of a strided layer's input gradient.
  if (has_window(width, 1, 1)) return slide_along<1, 1, OwnLane>;
  if (has_window(width, 2, 1)) return slide_along<2, 1, OwnLane>;
  if (has_window(width, 5, 1)) return slide_along<5, 1, OwnLane>;
  if (has_window(width, 5, 2)) return slide_along<5, 2, OwnLane>;
  if (has_window(width, 7, 1)) return slide_along<7, 1, OwnLane>;
  return convolve_any_line;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

LineKernel sliding_kernel(Isa isa, int64_t group, const AxisSweep& width) {
  return COTAN_DISPATCH(isa, choose_kernel)(group, width);
}

}  // namespace cotan::cpu
#endif

// Floats to bytes.
#include "backends/cpu/kernels/quantize.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/quantize.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

template <class Divide>
HWY_INLINE void encode_all(const float* x, int64_t count, const ByteCoding& coding, uint8_t* codes,
                           const Divide& divide) {
  const Encoder encoder = encoder_for(coding, steps_of(coding));
  const auto encode_from = [&](const float* from) COTAN_INLINE {
    return encode(encoder, divide(load(from)), divide(load(from + kLanes)), divide(load(from + 2 * kLanes)),
                  divide(load(from + 3 * kLanes)));
  };
  int64_t index = 0;
  for (; index + kByteLanes <= count; index += kByteLanes) store(encode_from(x + index), codes + index);
  if (index == count) return;
  float tail[kByteLanes] = {};
  std::copy(x + index, x + count, tail);
  store_bytes(encode_from(tail), codes + index, count - index);
}

void quantize_run(const float* x, int64_t count, const ByteCoding& coding, uint8_t* codes) {
  const Floats scale = splat(coding.scale);
  if (!HWY_NATIVE_FMA || !(coding.scale > 0x1p-60f && coding.scale < 0x1p60f))
    return encode_all(x, count, coding, codes, [&](Floats value) COTAN_INLINE { return value / scale; });
  // A product with the reciprocal, corrected once by its exact remainder, is the correctly rounded quotient, unless it
  // overflows. It then gives NaN, which is right only for the least code: hence the cap.
  const Floats reciprocal = splat(1 / coding.scale), cap = splat(512 * coding.scale);
  encode_all(x, count, coding, codes, [&](Floats value) COTAN_INLINE {
    const Floats capped = at_most(value, cap), estimate = capped * reciprocal;
    return hn::MulAdd(hn::NegMulAdd(estimate, scale, capped), reciprocal, estimate);
  });
}

void quantize_pixels(const float* x, int64_t channels, int64_t channel_stride, int64_t pixels, const ByteCoding& coding,
                     uint8_t* codes) {
  constexpr int64_t kPlanes = 3, kPlanePixels = 512;
  uint8_t planes[kPlanes][kPlanePixels];
  for (int64_t first = 0; first < pixels; first += kPlanePixels) {
    const int64_t count = std::min(kPlanePixels, pixels - first);
    for (int64_t channel = 0; channel < channels; channel += kPlanes) {
      const int64_t filled = std::min(kPlanes, channels - channel);
      for (int64_t plane = 0; plane < filled; ++plane)
        quantize_run(x + (channel + plane) * channel_stride + first, count, coding, planes[plane]);
      uint8_t* to = codes + first * channels + channel;
      int64_t pixel = 0;
      for (; channels == kPlanes && pixel + kByteLanes <= count; pixel += kByteLanes)
        hn::StoreInterleaved3(load(planes[0] + pixel), load(planes[1] + pixel), load(planes[2] + pixel), kBytes,
                              to + pixel * kPlanes);
      for (; pixel < count; ++pixel)
        for (int64_t plane = 0; plane < filled; ++plane) to[pixel * channels + plane] = planes[plane][pixel];
    }
  }
}

ValueRange range_of_run(const float* x, int64_t count) {
  // Ordered as integers, every NaN lies beyond the infinity of its sign, so two maxima find all that is asked for.
  Ints positive = hn::Zero(kInts);
  Words negative = hn::BitCast(kWords, splat(-0.0f));
  const auto take = [&](Floats a, Floats b) COTAN_INLINE {
    positive = hn::Max(positive, hn::Max(hn::BitCast(kInts, a), hn::BitCast(kInts, b)));
    negative = hn::Max(negative, hn::Max(hn::BitCast(kWords, a), hn::BitCast(kWords, b)));
  };
  int64_t index = 0;
  for (; index + 2 * kLanes <= count; index += 2 * kLanes) take(load(x + index), load(x + index + kLanes));
  for_each_vector(count - index,
                  [&](int64_t at, auto lanes) COTAN_INLINE { take(load(x + index + at, lanes), zeros()); });
  return {hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kWords, negative))),
          hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, positive)))};
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

// Threads share the elements in pieces that fill whole cache lines with codes.
constexpr int64_t kPiece = kCacheLineBytes;
constexpr double kCyclesPerPiece = 24;

/// Calls `body(first, count)` on runs that together cover the elements.
template <class Body>
void for_each_run(int64_t count, int threads, const Body& body) {
  parallel_ranges(threads, ceil_div(count, kPiece), kCyclesPerPiece, [&](int64_t begin, int64_t end, int) {
    body(begin * kPiece, std::min(count, end * kPiece) - begin * kPiece);
  });
}

}  // namespace

void quantize_bytes(const float* x, int64_t count, const ByteCoding& coding, void* codes, int threads) {
  const auto quantize = COTAN_DISPATCH(active_isa(), quantize_run);
  for_each_run(count, threads, [&](int64_t first, int64_t run) {
    quantize(x + first, run, coding, static_cast<uint8_t*>(codes) + first);
  });
}

void quantize_to_channels_last(const float* x, int64_t batch, int64_t channels, int64_t pixels,
                               const ByteCoding& coding, void* codes, int threads) {
  const auto quantize = COTAN_DISPATCH(active_isa(), quantize_pixels);
  for_each_run(batch * pixels, threads, [&](int64_t first, int64_t run) {
    for (const int64_t end = first + run; first < end;) {
      const int64_t image = first / pixels, pixel = first % pixels, count = std::min(end - first, pixels - pixel);
      quantize(x + image * channels * pixels + pixel, channels, pixels, count, coding,
               static_cast<uint8_t*>(codes) + first * channels);
      first += count;
    }
  });
}

ValueRange range_with_zero(const float* x, int64_t count, int threads) {
  const auto range_of = COTAN_DISPATCH(active_isa(), range_of_run);
  ValueRange whole;
  std::mutex mutex;
  for_each_run(count, threads, [&](int64_t first, int64_t run) {
    const ValueRange part = range_of(x + first, run);
    const std::lock_guard lock(mutex);
    whole = std::isunordered(part.low, part.high)
                ? ValueRange{NAN, NAN}
                : ValueRange{std::min(whole.low, part.low), std::max(whole.high, part.high)};
  });
  return whole;
}

}  // namespace cotan::cpu
#endif

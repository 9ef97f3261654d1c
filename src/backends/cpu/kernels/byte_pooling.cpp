// The maximum of each window of bytes, with the channels across the lanes of a vector.
#include "backends/cpu/kernels/byte_pooling.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/window_lines.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/byte_pooling.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Raises each result of a line to the greatest of its taps along one line of the input.
void raise_line(WindowAxis axis, Interval results, int64_t channels, uint8_t flip_bits, const uint8_t* x, uint8_t* y) {
  const Bytes flip = hn::Set(kBytes, flip_bits);
  for (int64_t result = results.begin; result < results.end; ++result, y += channels) {
    const int64_t first = result * axis.stride - axis.pad_before;
    const Interval taps = steps_inside(first, axis.dilation, axis.kernel, axis.input);
    const auto raise = [&](int64_t channel, int64_t count) COTAN_INLINE {
      Bytes most = hn::Xor(load_bytes(kBytes, y + channel, count), flip);
      for (int64_t tap = taps.begin; tap < taps.end; ++tap)
        most = hn::Max(
            most, hn::Xor(load_bytes(kBytes, x + (first + tap * axis.dilation) * channels + channel, count), flip));
      store_bytes(hn::Xor(most, flip), y + channel, count);
    };
    int64_t channel = 0;
    for (; channel + kByteLanes <= channels; channel += kByteLanes) raise(channel, kByteLanes);
    if (channel < channels) raise(channel, channels - channel);
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void max_pool_bytes(const PoolShape& shape, bool is_signed, const void* x, void* y, int threads) {
  if (shape.channels == 0) return;
  constexpr int64_t kLineBytes = 8192;  // of results, which stay in L1 from one line of taps to the next
  const auto raise = COTAN_DISPATCH(active_isa(), raise_line);
  const Window& window = shape.window;
  const uint8_t least = sign_flip(is_signed);
  const auto pool_line = [&](const ResultLine& line) {
    uint8_t* results = static_cast<uint8_t*>(y) + line.first_pixel * shape.channels;
    std::memset(results, least, (line.width.end - line.width.begin) * shape.channels);
    for (int64_t depth = 0; depth < window[0].kernel; ++depth)
      for (int64_t height = 0; height < window[1].kernel; ++height)
        if (const int64_t source = line.source(window, depth, height); source >= 0)
          raise(window[2], line.width, shape.channels, least, static_cast<const uint8_t*>(x) + source * shape.channels,
                results);
  };
  const auto cycles = static_cast<double>(kernel_taps(window) * ceil_div(shape.channels, 32));
  parallel_ranges(threads, shape.batch * output_pixels(window), cycles, [&](int64_t begin, int64_t end, int) {
    for_each_line(window, {begin, end}, ceil_div(kLineBytes, shape.channels), pool_line);
  });
}

}  // namespace cotan::cpu
#endif

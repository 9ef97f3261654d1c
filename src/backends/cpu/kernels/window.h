// The geometry of a window that slides over a channels-last image, as in convolution and pooling.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {

/// Along one spatial axis, tap `t` of output `o` reads input `o * stride + t * dilation - pad_before`. Whatever falls
/// outside the input is padding, so `output` implies the padding at the far end. Either may be negative.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad_before = 0;
};

/// The inputs under `outputs` consecutive outputs.
constexpr int64_t span_of(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

/// Whether each output reads the input at its own place, and no other.
constexpr bool keeps_pixels(const WindowAxis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad_before == 0 && axis.input == axis.output;
}

/// Depth, height and width. With fewer spatial axes, the leading ones keep their defaults.
using Window = std::array<WindowAxis, 3>;

constexpr int64_t input_pixels(const Window& w) { return w[0].input * w[1].input * w[2].input; }
constexpr int64_t output_pixels(const Window& w) { return w[0].output * w[1].output * w[2].output; }
constexpr int64_t kernel_taps(const Window& w) { return w[0].kernel * w[1].kernel * w[2].kernel; }
constexpr bool keeps_pixels(const Window& w) { return keeps_pixels(w[0]) && keeps_pixels(w[1]) && keeps_pixels(w[2]); }
/// Whether there are at most two spatial axes.
constexpr bool is_flat(const Window& w) { return w[0].input * w[0].output * w[0].kernel == 1 && w[0].pad_before == 0; }

/// The indices from `begin` up to `end`.
struct Interval {
  int64_t begin, end;
};

/// One of `parts` nearly equal pieces.
constexpr Interval part_of(Interval whole, int64_t parts, int64_t index) {
  const int64_t count = whole.end - whole.begin;
  return {whole.begin + part_start(count, parts, index), whole.begin + part_start(count, parts, index + 1)};
}

/// The t below `count` for which `first + t * step` lies in [0, size). `step` is not zero.
constexpr Interval steps_inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  if (step < 0) first = size - 1 - first, step = -step;
  const int64_t begin = first >= 0 ? 0 : std::min(count, (step - 1 - first) / step);
  const int64_t end = first + (count - 1) * step < size ? count : (size - first + step - 1) / step;
  return {begin, std::max(begin, end)};
}

}  // namespace cotan::cpu

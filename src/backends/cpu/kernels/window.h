// The geometry of a window that slides over a channels-last image, as in convolution and pooling.
#pragma once

#include <array>
#include <cstdint>

namespace cotan::cpu {

/// Along one spatial axis, tap `t` of output `o` reads input `o * stride + t * dilation - pad_before`. Whatever falls
/// outside the input is padding, so `output` implies the padding at the far end. Either may be negative.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad_before = 0;
};

/// Depth, height and width. With fewer spatial axes, the leading ones keep their defaults.
using Window = std::array<WindowAxis, 3>;

constexpr int64_t input_pixels(const Window& w) { return w[0].input * w[1].input * w[2].input; }
constexpr int64_t output_pixels(const Window& w) { return w[0].output * w[1].output * w[2].output; }
constexpr int64_t kernel_taps(const Window& w) { return w[0].kernel * w[1].kernel * w[2].kernel; }

}  // namespace cotan::cpu

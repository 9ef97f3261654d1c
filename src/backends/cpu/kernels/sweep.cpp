// Works out a convolution's sweeps, and pads their source.
#include "backends/cpu/kernels/sweep.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

std::vector<AxisSweep> axis_sweeps(const WindowAxis& axis, ConvolutionPass pass) {
  const auto [input, output, kernel, stride, dilation, pad] = axis;
  if (pass == ConvolutionPass::Forward)
    return {{output, kernel, 0, 1, output, -pad, stride, dilation, input, 0, 1, kernel}};
  // Input i takes tap t from output (i + pad - t * dilation) / stride, where that is whole.
  const int64_t common = std::gcd(stride, dilation), period = stride / common;
  std::vector<AxisSweep> sweeps;
  for (int64_t phase = 0; phase < std::clamp<int64_t>(input, 1, stride); ++phase) {
    int64_t tap = 0;
    while (tap < kernel && (phase + pad - tap * dilation) % stride != 0) ++tap;
    sweeps.push_back({ceil_div(input - phase, stride), ceil_div(kernel - tap, period), phase, stride, input,
                      (phase + pad - tap * dilation) / stride, 1, -dilation / common, output, tap, period, kernel});
  }
  return sweeps;
}

template <int Block>
void copy_pixels(const float* from, int64_t from_stride, int64_t pixels, float* to) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel)
    std::memcpy(to + pixel * Block, from + pixel * from_stride, Block * sizeof(float));
}

}  // namespace

std::vector<Sweep> sweeps_of(const Window& window, ConvolutionPass pass) {
  std::vector<Sweep> sweeps;
  for (const AxisSweep& depth : axis_sweeps(window[0], pass))
    for (const AxisSweep& height : axis_sweeps(window[1], pass))
      for (const AxisSweep& width : axis_sweeps(window[2], pass)) sweeps.push_back({depth, height, width});
  return sweeps;
}

PaddedImage::PaddedImage(int64_t batch, int64_t channels, int64_t block, const std::vector<Sweep>& sweeps)
    : batch_(batch), channels_(channels), block_(block), is_copy_(block != channels) {
  for (int axis = 0; axis < 3; ++axis) {
    int64_t end = source_size_[axis] = sweeps[0][axis].source_size;
    for (const Sweep& sweep : sweeps) {
      const AxisSweep& along = sweep[axis];
      if (along.count == 0 || along.taps == 0) continue;
      const int64_t reach = (along.taps - 1) * along.tap_step;
      first_[axis] = std::min(first_[axis], along.source_first + std::min<int64_t>(reach, 0));
      end = std::max(end, along.source_first + (along.count - 1) * along.source_step + std::max<int64_t>(reach, 0) + 1);
    }
    size_[axis] = end - first_[axis];
    is_copy_ |= size_[axis] != source_size_[axis];
  }
  stride_ = {size_[1] * size_[2] * block, size_[2] * block, block};
  image_stride_ = size_[0] * stride_[0];
  block_stride_ = odd_lines(batch * image_stride_);
}

int64_t PaddedImage::floats() const { return is_copy_ && channels_ > 0 ? channels_ / block_ * block_stride_ : 0; }

const float* PaddedImage::prepare(const float* source, float* copy, int threads) const {
  if (floats() == 0) return source;
  const auto cycles = static_cast<double>(size_[2] * channels_) / 2;
  parallel_ranges(threads, batch_ * size_[0] * size_[1], cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t line = begin; line < end; ++line) copy_line(source, copy, line);
  });
  return copy;
}

void PaddedImage::copy_line(const float* source, float* copy, int64_t line) const {
  const int64_t image = line / (size_[0] * size_[1]);
  const int64_t z = line / size_[1] % size_[0] + first_[0], y = line % size_[1] + first_[1];
  const bool is_inside = z >= 0 && z < source_size_[0] && y >= 0 && y < source_size_[1];
  const int64_t before = -first_[2], pixels = is_inside ? source_size_[2] : 0;
  const float* from =
      source + (is_inside ? ((image * source_size_[0] + z) * source_size_[1] + y) * pixels * channels_ : 0);
  float* to = copy + line * stride_[1];
  for (int64_t channel = 0; channel < channels_; channel += block_, to += block_stride_) {
    std::fill_n(to, before * block_, 0.f);
    float* inside = to + before * block_;
    if (block_ == channels_) {
      std::copy_n(from, pixels * block_, inside);
    } else if (block_ == 4) {
      copy_pixels<4>(from + channel, channels_, pixels, inside);
    } else if (block_ == 16) {
      copy_pixels<16>(from + channel, channels_, pixels, inside);
    } else {
      for (int64_t x = 0; x < pixels; ++x) std::copy_n(from + channel + x * channels_, block_, inside + x * block_);
    }
    std::fill(inside + pixels * block_, to + stride_[1], 0.f);
  }
}

int64_t PaddedImage::origin(const Sweep& sweep) const {
  int64_t offset = 0;
  for (int axis = 0; axis < 3; ++axis) offset += (sweep[axis].source_first - first_[axis]) * stride_[axis];
  return offset;
}

IndexMap PaddedImage::groups(int64_t count) const {
  return {{count, block_ == channels_ ? channels_ / count : channels_ / count / block_ * block_stride_}};
}

IndexMap PaddedImage::pixels(const Sweep& sweep) const {
  IndexMap map{{batch_, image_stride_}};
  for (int axis = 0; axis < 3; ++axis) map.append({sweep[axis].count, sweep[axis].source_step * stride_[axis]});
  return map;
}

IndexMap PaddedImage::patch(const Sweep& sweep, int64_t group_channels) const {
  IndexMap map = block_ == channels_ ? IndexMap{{group_channels, 1}}
                                     : IndexMap{{group_channels / block_, block_stride_}, {block_, 1}};
  for (int axis = 0; axis < 3; ++axis) map.append({sweep[axis].taps, sweep[axis].tap_step * stride_[axis]});
  return map;
}

}  // namespace cotan::cpu

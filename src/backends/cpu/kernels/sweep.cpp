// Works out a convolution's sweeps, and pads their source.
#include "backends/cpu/kernels/sweep.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// A longer line, such as a recording's only one, is copied in pieces that threads can share.
constexpr int64_t kPieceFloats = 1 << 15;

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

PaddedImage::PaddedImage(int64_t batch, int64_t channels, int64_t block, const std::vector<Sweep>& sweeps,
                         const ImageLayout& layout)
    : batch_(batch),
      channels_(channels),
      block_(block),
      source_pitch_(layout.x_pitch > 0 ? layout.x_pitch : channels),
      is_copy_(block != channels && !layout.x_is_planar) {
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
  const int64_t source_pixels = source_size_[0] * source_size_[1] * source_size_[2];
  source_image_stride_ = source_pixels * source_pitch_;
  if (layout.x_is_planar) source_pitch_ = 1, source_channel_stride_ = source_pixels;
  const int64_t pitch = is_copy_ ? block : source_pitch_;
  stride_ = {size_[1] * size_[2] * pitch, size_[2] * pitch, pitch};
  image_stride_ = is_copy_ ? size_[0] * stride_[0] : source_image_stride_;
  block_stride_ = is_copy_ ? odd_lines(batch * image_stride_) : source_channel_stride_;
}

int64_t PaddedImage::floats() const { return is_copy_ && channels_ > 0 ? channels_ / block_ * block_stride_ : 0; }

const float* PaddedImage::prepare(const float* source, float* copy, int threads) const {
  if (floats() == 0) return source;
  const int64_t pieces = std::clamp<int64_t>(size_[2] * channels_ / kPieceFloats, 1, std::max<int64_t>(size_[2], 1));
  const double cycles = static_cast<double>(size_[2] * channels_) / static_cast<double>(2 * pieces);
  parallel_ranges(threads, batch_ * size_[0] * size_[1] * pieces, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index)
      copy_piece(source, copy, index / pieces, part_of({0, size_[2]}, pieces, index % pieces));
  });
  return copy;
}

void PaddedImage::copy_piece(const float* source, float* copy, int64_t line, Interval columns) const {
  const int64_t image = line / (size_[0] * size_[1]), length = columns.end - columns.begin;
  const int64_t z = line / size_[1] % size_[0] + first_[0], y = line % size_[1] + first_[1],
                x = columns.begin + first_[2];
  const bool is_inside = z >= 0 && z < source_size_[0] && y >= 0 && y < source_size_[1];
  const Interval across = is_inside ? steps_inside(x, 1, length, source_size_[2]) : Interval{0, 0};
  const int64_t before = across.begin, pixels = across.end - across.begin;
  const int64_t first_pixel = (z * source_size_[1] + y) * source_size_[2] + x + before;
  const float* from = source + (pixels > 0 ? image * source_image_stride_ + first_pixel * source_pitch_ : 0);
  float* to = copy + line * stride_[1] + columns.begin * block_;
  for (int64_t channel = 0; channel < channels_; channel += block_, to += block_stride_) {
    std::fill_n(to, before * block_, 0.f);
    const float* const first = from + channel * source_channel_stride_;
    float* inside = to + before * block_;
    if (block_ == source_pitch_) {
      std::copy_n(first, pixels * block_, inside);
    } else if (block_ == 4) {
      copy_pixels<4>(first, source_pitch_, pixels, inside);
    } else if (block_ == 16) {
      copy_pixels<16>(first, source_pitch_, pixels, inside);
    } else {
      for (int64_t at = 0; at < pixels; ++at) std::copy_n(first + at * source_pitch_, block_, inside + at * block_);
    }
    std::fill(inside + pixels * block_, to + length * block_, 0.f);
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

// Each task pads a piece of one group's input planes in cache, and then computes the results over it row by row.
#include "backends/cpu/kernels/planar_convolution.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/product.h"
#include "ir/fail.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/planar_convolution.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

template <int Channels, int Vectors>
HWY_INLINE void convolve_tile(const PlanarRow& row, int64_t x) {
  Floats sums[Channels][Vectors];
  COTAN_UNROLL
  for (int channel = 0; channel < Channels; ++channel) {
    COTAN_UNROLL
    for (int i = 0; i < Vectors; ++i) sums[channel][i] = zeros();
  }
  const float* weights = row.weights;
  for (const int64_t offset : row.offsets) {
    const float* source = row.source + x + offset;
    keep_in_register(source);
    Floats pixels[Vectors];
    COTAN_UNROLL
    for (int channel = 0; channel < Channels; ++channel) {
      const Floats weight = splat(weights[channel * row.offsets.size()]);
      COTAN_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        if (channel == 0) pixels[i] = load(source + i * kLanes);
        accumulate(sums[channel][i], weight, pixels[i]);
      }
    }
    ++weights;
  }
  const Floats low = splat(row.low), high = splat(row.high);
  COTAN_UNROLL
  for (int channel = 0; channel < Channels; ++channel) {
    const int64_t at = channel * row.plane_stride + x;
    COTAN_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      Floats sum = sums[channel][i];
      if (row.bias) sum += load(row.bias + x + i * kLanes);
      if (row.residual) sum += load(row.residual + at + i * kLanes);
      store(at_most(at_least(sum, low), high), row.result + at + i * kLanes);
    }
  }
}

/// Takes `Channels` channels at a time for as long as there are that many, and returns the rest.
template <int Channels, int Vectors>
HWY_NOINLINE PlanarRow convolve_channels(PlanarRow row) {
  for (; row.channels >= Channels; row.channels -= Channels) {
    int64_t x = 0;
    for (; x + Vectors * kLanes <= row.columns; x += Vectors * kLanes) convolve_tile<Channels, Vectors>(row, x);
    for (; x < row.columns; x += kLanes) convolve_tile<Channels, 1>(row, std::min(x, row.columns - kLanes));
    row.weights += Channels * row.offsets.size();
    row.result += Channels * row.plane_stride;
    if (row.residual) row.residual += Channels * row.plane_stride;
  }
  return row;
}

void convolve_row(const PlanarRow& row) { convolve_channels<1, 6>(convolve_channels<4, 3>(row)); }

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {
namespace {

// With more channels in a group, the channels-last kernels make up for the conversions.
constexpr int64_t kMostChannels = 16;
// Narrower rows would leave the wide register tiles unused.
constexpr int64_t kNarrowestRow = 48;
// A task's piece of each plane has about this many pixels, and so has any one row of it at most.
constexpr int64_t kPiecePixels = 4096;

/// The inputs under `outputs` consecutive outputs.
int64_t span_of(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

bool has_padding(const WindowAxis& axis) {
  return axis.pad_before > 0 || span_of(axis, axis.output) - axis.pad_before > axis.input;
}

}  // namespace

bool PlanarConvolution::suits(const ConvolutionShape& shape) {
  const auto& [depth, height, width] = shape.window;
  return is_flat(shape.window) && width.stride == 1 && width.output >= kNarrowestRow && height.output > 0 &&
         std::max(shape.in_channels, shape.out_channels) <= kMostChannels * shape.groups;
}

PlanarConvolution::PlanarConvolution(const ConvolutionShape& shape, int threads)
    : height_(shape.window[1]),
      width_(shape.window[2]),
      batch_(shape.batch),
      groups_(shape.groups),
      inputs_(shape.in_channels / shape.groups),
      outputs_(shape.out_channels / shape.groups),
      isa_(active_isa()),
      segments_(ceil_div(width_.output, kPiecePixels)),
      row_stride_(width_.input),
      plane_stride_(height_.input * width_.input) {
  if (!suits(shape)) fail(ErrorKind::Internal, "this convolution needs channels last");
  const int64_t depth = inputs_ * kernel_taps(shape.window), columns = ceil_div(width_.output, segments_);
  const auto results = static_cast<double>(batch_ * shape.out_channels * output_pixels(shape.window));
  threads_ = useful_threads(threads, results * static_cast<double>(depth + 8) / 16);
  bands_ = ceil_div(height_.output, std::max(kPiecePixels / columns, 2 * span_of(height_, 1) - 1));
  if (has_padding(height_) || has_padding(width_)) {
    row_stride_ = whole_lines(span_of(width_, columns));
    plane_stride_ = odd_lines(span_of(height_, ceil_div(height_.output, bands_)) * row_stride_);
    copy_floats_ = inputs_ * plane_stride_;
  }
  offsets_.resize(depth);
  IndexMap{{inputs_, plane_stride_}, {height_.kernel, height_.dilation * row_stride_}, {width_.kernel, width_.dilation}}
      .fill(0, depth, offsets_.data());
}

/// Copies what the given results read.
void PlanarConvolution::copy_padded(const float* planes, Interval rows, Interval columns, float* copy) const {
  const int64_t top = rows.begin * height_.stride - height_.pad_before, left = columns.begin - width_.pad_before;
  const int64_t length = span_of(width_, columns.end - columns.begin);
  const Interval across = steps_inside(left, 1, length, width_.input);
  for (int64_t plane = 0; plane < inputs_; ++plane) {
    for (int64_t row = 0; row < span_of(height_, rows.end - rows.begin); ++row) {
      const auto [begin, end] = top + row >= 0 && top + row < height_.input ? across : Interval{0, 0};
      float* to = copy + plane * plane_stride_ + row * row_stride_;
      std::fill(to, to + begin, 0.f);
      if (begin < end)
        std::copy_n(planes + (plane * height_.input + top + row) * width_.input + left + begin, end - begin,
                    to + begin);
      std::fill(to + end, to + length, 0.f);
    }
  }
}

void PlanarConvolution::run(const float* x, const float* weights, float* y, const Epilogue& epilogue,
                            void* scratch) const {
  const auto convolve_row = COTAN_DISPATCH(isa_, convolve_row);
  parallel_for(threads_, batch_ * groups_ * bands_ * segments_, [&](int64_t task, int worker) {
    const int64_t group = task / (bands_ * segments_);  // counting through the batch
    const Interval rows = part_of({0, height_.output}, bands_, task / segments_ % bands_);
    const Interval columns = part_of({0, width_.output}, segments_, task % segments_);
    const float* source = x + group * inputs_ * height_.input * width_.input;
    if (copy_floats_ > 0) {
      float* copy = static_cast<float*>(scratch) + worker * copy_floats_;
      copy_padded(source, rows, columns, copy);
      source = copy;
    } else {
      source += (rows.begin * height_.stride - height_.pad_before) * row_stride_ + columns.begin - width_.pad_before;
    }
    const int64_t first_row = group * outputs_ * height_.output + rows.begin, count = columns.end - columns.begin;
    for (int64_t row = 0; row < rows.end - rows.begin; ++row) {
      const int64_t at = (first_row + row) * width_.output + columns.begin;
      convolve_row({source + row * height_.stride * row_stride_, offsets_,
                    weights + group % groups_ * outputs_ * offsets_.size(), outputs_, count,
                    height_.output * width_.output, epilogue.bias ? epilogue.bias + columns.begin : nullptr,
                    epilogue.residual ? epilogue.residual + at : nullptr, y + at, epilogue.low, epilogue.high});
    }
    for (int64_t plane = 0; plane < outputs_ && epilogue.on_block; ++plane)
      epilogue.on_block({first_row + plane * height_.output, rows.end - rows.begin, columns.begin, count}, worker);
  });
}

}  // namespace cotan::cpu
#endif

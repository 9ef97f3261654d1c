// Each task computes a band of one group's results. It reads its input in place, or pads a copy of it in cache.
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

constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
// A tile of one row asks for its results so far ahead: several tiles, whose time covers that of memory.
constexpr int64_t kResultLead = 8 * kLineFloats;

/// Computes a tile of results. `first` is the first one's offset in the block.
template <int Channels, int Rows, int Vectors>
HWY_INLINE void convolve_tile(const PlanarBlock& block, const float* corner, const float* weights, int64_t first,
                              int64_t x) {
  Floats sums[Channels][Rows][Vectors];
  const auto for_each_sum = [&](const auto& body) COTAN_INLINE {
    COTAN_UNROLL
    for (int index = 0; index < Channels * Rows * Vectors; ++index) {
      const int channel = index / (Rows * Vectors), row = index / Vectors % Rows, vector = index % Vectors;
      body(sums[channel][row][vector], channel, row, vector);
    }
  };
  for_each_sum([](Floats& sum, int, int, int) COTAN_INLINE { sum = zeros(); });
  const int64_t depth = std::ssize(block.offsets), source_stride = block.source_stride;
  if (Rows > 1 && block.rows_share_sources) {
    for (int64_t tap = 0, taps = depth / kSharedRows; tap < taps; ++tap) {
      const float* source = corner + block.offsets[tap];
      const Floats column[kSharedRows] = {splat(weights[tap]), splat(weights[taps + tap]),
                                          splat(weights[2 * taps + tap])};
      COTAN_UNROLL
      for (int from = 0; from < Rows + kSharedRows - 1; ++from, source += source_stride) {
        Floats pixels[Vectors];
        COTAN_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) pixels[vector] = load(source + vector * kLanes);
        for_each_sum([&](Floats& sum, int, int row, int vector) COTAN_INLINE {
          if (from >= row && from < row + kSharedRows) accumulate(sum, column[from - row], pixels[vector]);
        });
      }
    }
  } else {
    for (const int64_t offset : block.offsets) {
      const float* source = corner + offset;
      keep_in_register(source);
      Floats pixels[Rows][Vectors];
      for_each_sum([&](Floats& sum, int channel, int row, int vector) COTAN_INLINE {
        if (channel == 0) pixels[row][vector] = load(source + row * source_stride + vector * kLanes);
        accumulate(sum, splat(weights[channel * depth]), pixels[row][vector]);
      });
      ++weights;
    }
  }
  const int64_t plane_stride = block.plane_stride, row_stride = block.row_stride;
  const auto at = [&](auto* start, int channel, int row, int vector)
                      COTAN_INLINE { return start + channel * plane_stride + row * row_stride + vector * kLanes; };
  if (block.bias)
    for_each_sum([bias = block.bias + x](Floats& sum, int, int, int vector)
                     COTAN_INLINE { sum += load(bias + vector * kLanes); });
  if (block.residual)
    for_each_sum([&, residual = block.residual + first](Floats& sum, auto... place)
                     COTAN_INLINE { sum += load(at(residual, place...)); });
  // A tile writes along several streams, which the hardware is slow to follow.
  const float* const later = block.result + first + (Rows > 1 ? Rows * row_stride : kResultLead);
  for_each_sum([&](Floats, int channel, int row, int vector) COTAN_INLINE {
    if (vector * kLanes % kLineFloats == 0) __builtin_prefetch(at(later, channel, row, vector), 0, Rows > 1 ? 2 : 3);
  });
  const Floats low = splat(block.low), high = splat(block.high);
  for_each_sum([&, result = block.result + first](Floats sum, auto... place)
                   COTAN_INLINE { store(at_most(at_least(sum, low), high), at(result, place...)); });
}

/// Computes `Rows` rows of some channels, whose count is a multiple of `Channels`.
template <int Channels, int Rows, int Vectors>
HWY_NOINLINE void convolve_rows(const PlanarBlock& block, Interval channels, int64_t row) {
  const auto convolve_at = [&](auto vectors, int64_t x) COTAN_INLINE {
    constexpr int kLines = Rows * ceil_div(decltype(vectors)::value * kLanes, kLineFloats);
    const float* later = block.later + row * block.later_row_stride + x;
    for (int64_t plane = 0; plane < block.later_planes; ++plane, later += block.later_plane_stride) {
      COTAN_UNROLL
      for (int line = 0; line < kLines; ++line)
        __builtin_prefetch(later + line % Rows * block.later_row_stride + line / Rows * kLineFloats, 0, 2);
    }
    for (int64_t channel = channels.begin; channel < channels.end; channel += Channels)
      convolve_tile<Channels, Rows, decltype(vectors)::value>(
          block, block.source + row * block.source_stride + x, block.weights + channel * block.offsets.size(),
          channel * block.plane_stride + row * block.row_stride + x, x);
  };
  int64_t x = 0;
  for (; x + Vectors * kLanes <= block.columns; x += Vectors * kLanes)
    convolve_at(std::integral_constant<int, Vectors>(), x);
  for (; x < block.columns; x += kLanes)
    convolve_at(std::integral_constant<int, 1>(), std::min(x, block.columns - kLanes));
}

/// Channels share their loads where there are enough of them. Otherwise several rows give the independent sums.
void convolve_block(const PlanarBlock& block) {
  const Interval grouped{0, block.channels / 4 * 4}, single{grouped.end, block.channels};
  for (int64_t row = 0; row < block.rows && grouped.end > 0; ++row) convolve_rows<4, 1, 3>(block, grouped, row);
  if (single.begin == single.end) return;
  int64_t row = 0;
  for (; row + kPlanarRows <= block.rows; row += kPlanarRows) convolve_rows<1, kPlanarRows, 2>(block, single, row);
  for (; row < block.rows; ++row) convolve_rows<1, 1, 6>(block, single, row);
}

/// Writes rows of `length` floats: those `inside` from memory that starts at `from`, and zeros round them. It may write
/// up to a vector more.
void pad_rows(const float* from, int64_t from_stride, int64_t rows, Interval inside, int64_t length, float* to,
              int64_t to_stride) {
  const int64_t count = inside.end - inside.begin;
  for (; rows > 0; --rows, from += from_stride, to += to_stride) {
    for (int64_t x = 0; x < inside.begin; x += kLanes) store(zeros(), to + x);
    if (count >= kLanes) {
      for (int64_t x = 0; x + kLanes < count; x += kLanes) store(load(from + x), to + inside.begin + x);
      store(load(from + count - kLanes), to + inside.end - kLanes);
    } else if (count > 0) {
      store(load(from, count), to + inside.begin);
    }
    for (int64_t x = inside.end; x < length; x += kLanes) store(zeros(), to + x);
  }
}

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

// A piece at least this wide is read in place but for its edges, which are a cache line wide.
constexpr int64_t kWidePiece = 256, kEdgeColumns = 16;

/// The outputs that read no padding.
Interval inner_outputs(const WindowAxis& axis) {
  return steps_inside(-axis.pad_before, axis.stride, axis.output, axis.input - span_of(axis, 1) + 1);
}

bool has_padding(const WindowAxis& axis) {
  const Interval inner = inner_outputs(axis);
  return inner.end - inner.begin < axis.output;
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
      segments_(ceil_div(width_.output, kPiecePixels)) {
  if (!suits(shape)) fail(ErrorKind::Internal, "this convolution needs channels last");
  const int64_t depth = inputs_ * kernel_taps(shape.window), columns = ceil_div(width_.output, segments_);
  const auto results = static_cast<double>(batch_ * shape.out_channels * output_pixels(shape.window));
  threads_ = useful_threads(threads, results * static_cast<double>(depth + 8) / 16);
  band_ =
      std::min(height_.output, round_up(std::max(kPiecePixels / columns, 2 * span_of(height_, 1) - 1), kPlanarRows));
  in_x_ = planes_at(width_.input, height_.input * width_.input);
  if (has_padding(height_) || has_padding(width_)) {
    const int64_t row_stride = whole_lines(span_of(width_, columns));
    in_copy_ = planes_at(row_stride, odd_lines(span_of(height_, band_) * row_stride + kWidestPanel));
    copy_floats_ = inputs_ * in_copy_.plane_stride;
  }
}

PlanarConvolution::Planes PlanarConvolution::planes_at(int64_t row_stride, int64_t plane_stride) const {
  const IndexMap window{
      {inputs_, plane_stride}, {height_.kernel, height_.dilation * row_stride}, {width_.kernel, width_.dilation}};
  Planes planes{row_stride, plane_stride, std::vector<int64_t>(window.size())};
  window.fill(0, window.size(), planes.offsets.data());
  return planes;
}

/// Those of a piece that need no copy. What is left to either side is nothing, or at least a vector wide.
Interval PlanarConvolution::columns_in_place(const Piece& piece) const {
  if (copy_floats_ == 0) return piece.columns;
  const Interval rows = inner_outputs(height_), inner = inner_outputs(width_);
  auto [begin, end] = piece.columns;
  if (begin < inner.begin) begin = std::max(inner.begin, begin + kEdgeColumns);
  if (end > inner.end) end = std::min(inner.end, end - kEdgeColumns);
  // Several planes take enough arithmetic to hide the copy, and read it quicker than x, whose rows are not aligned.
  const bool pays =
      inputs_ == 1 && piece.rows.begin >= rows.begin && piece.rows.end <= rows.end && end - begin >= kWidePiece;
  return pays ? Interval{begin, end} : Interval{piece.columns.end, piece.columns.end};
}

/// Copies what the given results read.
void PlanarConvolution::copy_padded(const float* planes, Interval rows, Interval columns, float* copy) const {
  const int64_t top = rows.begin * height_.stride - height_.pad_before, left = columns.begin - width_.pad_before;
  const int64_t length = span_of(width_, columns.end - columns.begin);
  const Interval across = steps_inside(left, 1, length, width_.input);
  const int64_t height = span_of(height_, rows.end - rows.begin), stride = in_copy_.row_stride;
  const Interval down = across.begin < across.end ? steps_inside(top, 1, height, height_.input) : Interval{0, 0};
  const int64_t corner = down.begin < down.end ? (top + down.begin) * width_.input + left + across.begin : 0;
  const auto pad_rows = COTAN_DISPATCH(isa_, pad_rows);
  for (int64_t plane = 0; plane < inputs_; ++plane, planes += in_x_.plane_stride, copy += in_copy_.plane_stride) {
    pad_rows(planes, 0, down.begin, {0, 0}, length, copy, stride);
    pad_rows(planes + corner, width_.input, down.end - down.begin, across, length, copy + down.begin * stride, stride);
    pad_rows(planes, 0, height - down.end, {0, 0}, length, copy + down.end * stride, stride);
  }
}

/// Reads x in place if there is no memory for a copy.
void PlanarConvolution::convolve(const Operands& operands, const Piece& piece, float* copy, bool prefetches) const {
  const auto& [group, rows, columns] = piece;
  if (columns.begin == columns.end) return;
  const Planes& planes = copy ? in_copy_ : in_x_;
  const float* const x = operands.x + group * inputs_ * in_x_.plane_stride;
  const int64_t corner =
      (rows.begin * height_.stride - height_.pad_before) * width_.input + columns.begin - width_.pad_before;
  if (copy) copy_padded(x, rows, columns, copy);
  const int64_t at = (group * outputs_ * height_.output + rows.begin) * width_.output + columns.begin;
  const Epilogue& epilogue = operands.epilogue;
  // The hardware follows planes that are read in order, as they are without padding or in one band.
  prefetches = prefetches && copy_floats_ > 0 && band_ < height_.output;
  const auto convolve_block = COTAN_DISPATCH(isa_, convolve_block);
  convolve_block(
      {.channels = outputs_,
       .rows = rows.end - rows.begin,
       .columns = columns.end - columns.begin,
       .source = copy ? copy : x + corner,
       .source_stride = height_.stride * planes.row_stride,
       .offsets = planes.offsets,
       .rows_share_sources = inputs_ == 1 && height_.kernel == kSharedRows && height_.stride == height_.dilation,
       .weights = operands.weights + group % groups_ * outputs_ * planes.offsets.size(),
       .result = operands.y + at,
       .plane_stride = height_.output * width_.output,
       .row_stride = width_.output,
       .bias = epilogue.bias ? epilogue.bias + columns.begin : nullptr,
       .residual = epilogue.residual ? epilogue.residual + at : nullptr,
       .low = epilogue.low,
       .high = epilogue.high,
       .later = x + std::min(height_.input, rows.end * height_.stride) * width_.input + columns.begin,
       .later_planes = prefetches ? inputs_ : 0,
       .later_plane_stride = in_x_.plane_stride,
       .later_row_stride = height_.stride * width_.input});
}

void PlanarConvolution::run(const float* x, const float* weights, float* y, const Epilogue& epilogue,
                            void* scratch) const {
  const Operands operands{x, weights, y, epilogue};
  const int64_t bands = ceil_div(height_.output, band_);
  parallel_for(threads_, batch_ * groups_ * bands * segments_, [&](int64_t task, int worker) {
    const int64_t group = task / (bands * segments_), top = task / segments_ % bands * band_;
    const Interval rows{top, std::min(height_.output, top + band_)};
    const Interval columns = part_of({0, width_.output}, segments_, task % segments_);
    const Interval inner = columns_in_place({group, rows, columns});
    float* const copy = static_cast<float*>(scratch) + worker * copy_floats_;
    convolve(operands, {group, rows, inner}, nullptr, true);
    convolve(operands, {group, rows, {columns.begin, inner.begin}}, copy, inner.begin == inner.end);
    convolve(operands, {group, rows, {inner.end, columns.end}}, copy, false);
    for (int64_t plane = 0; plane < outputs_ && epilogue.on_block; ++plane)
      epilogue.on_block({(group * outputs_ + plane) * height_.output + rows.begin, rows.end - rows.begin, columns.begin,
                         columns.end - columns.begin},
                        worker);
  });
}

}  // namespace cotan::cpu
#endif

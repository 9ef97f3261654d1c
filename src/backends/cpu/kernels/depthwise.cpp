// Packs narrow filters, and shares the lines of the result among threads.
#include "backends/cpu/kernels/depthwise.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {
namespace {

constexpr double kCyclesPerProduct = 0.125;

// A wider group fills the tiles of a matrix product as well.
constexpr int64_t kWidestGroup = 32;
// With fewer lines than this for each thread, they are cut into blocks of channels as well.
constexpr int64_t kLinesPerThread = 4;

/// The sweeps, with the taps along the width in the order that goes up the source.
std::vector<Sweep> ascending_sweeps(const Window& window, ConvolutionPass pass) {
  std::vector<Sweep> sweeps = sweeps_of(window, pass);
  for (Sweep& sweep : sweeps) {
    AxisSweep& width = sweep[2];
    if (width.tap_step > 0) continue;
    width.source_first += (width.taps - 1) * width.tap_step, width.tap_step *= -1;
    width.weight_first += (width.taps - 1) * width.weight_step, width.weight_step *= -1;
  }
  return sweeps;
}

}  // namespace

bool Depthwise::suits(const ConvolutionShape& shape, ConvolutionPass pass) {
  if (is_depthwise(shape)) return true;
  const int64_t group = shape.in_channels / shape.groups;
  if (shape.groups == 1 || shape.in_channels != shape.out_channels || group == 0 || group > kWidestGroup) return false;
  if (pass == ConvolutionPass::InputGradient && shape.window[2].stride > 1) return false;
  return sliding_kernel(active_isa(), group, ascending_sweeps(shape.window, pass)[0][2]) != nullptr;
}

Depthwise::Depthwise(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads)
    : shape_(shape),
      sweeps_(ascending_sweeps(shape.window, pass)),
      is_forward_(pass == ConvolutionPass::Forward),
      weights_are_packed_(weights_are_packed),
      threads_(threads),
      isa_(active_isa()),
      channels_(shape.in_channels),
      group_(channels_ / shape.groups),
      lanes_(microkernels(isa_).lanes),
      grain_(std::lcm(group_, whole_lines(1))) {
  for (const Sweep& sweep : sweeps_) kernels_.push_back(sliding_kernel(isa_, group_, sweep[2]));
}

/// A worker has a table of the rows under a window.
int64_t Depthwise::worker_floats() const {
  return whole_lines(shape_.window[0].kernel * shape_.window[1].kernel * (sizeof(TapRow) / sizeof(float)));
}

/// Calls `body(plain, packed)` with the offsets of the first tap between each pair of channels.
template <class Body>
void Depthwise::for_each_filter(const Body& body) const {
  const int64_t taps = kernel_taps(shape_.window);
  for (int64_t channel = 0; channel < channels_; ++channel) {
    const int64_t place = channel % group_, lane = channel % lanes_;
    for (int64_t member = 0; member < group_; ++member) {
      const int64_t filter = is_forward_ ? channel * group_ + member : (channel - place + member) * group_ + place;
      body(filter * taps, (channel - lane) * channel_weights() + member * taps * lanes_ + lane);
    }
  }
}

void Depthwise::pack_weights(const void* weights, float* packed) const {
  const int64_t taps = kernel_taps(shape_.window);
  std::fill(packed + channels_ / lanes_ * lanes_ * channel_weights(), packed + packed_floats(), 0.f);
  for_each_filter([&](int64_t from, int64_t to) {
    for (int64_t tap = 0; tap < taps; ++tap) packed[to + tap * lanes_] = static_cast<const float*>(weights)[from + tap];
  });
}

void Depthwise::unpack_weights(const float* packed, void* weights) const {
  const int64_t taps = kernel_taps(shape_.window);
  for_each_filter([&](int64_t to, int64_t from) {
    for (int64_t tap = 0; tap < taps; ++tap) static_cast<float*>(weights)[to + tap] = packed[from + tap * lanes_];
  });
}

/// A block's weights are read again for each few pixels, and so must stay in L2 beside its lines.
int64_t Depthwise::block_count(int64_t lines) const {
  const int64_t for_cache = ceil_div(packed_floats(), l2_floats() / 4);
  const int64_t for_threads = threads_ > 1 ? ceil_div(kLinesPerThread * threads_, lines) : 1;
  return std::min(ceil_div(channels_, grain_), std::max(for_cache, for_threads));
}

/// It fills the table of `rows`.
SlidingLine Depthwise::line_at(const Sweep& sweep, LinePlace place, Interval channels, const float* source,
                               const float* weights, float* result, const Epilogue& epilogue, TapRow* rows) const {
  const auto& [depth, height, width] = sweep;
  const auto [image, z, y] = place;
  const int64_t front = depth.source_first + z * depth.source_step, top = height.source_first + y * height.source_step;
  const Interval planes = steps_inside(front, depth.tap_step, depth.taps, depth.source_size);
  const Interval lines = steps_inside(top, height.tap_step, height.taps, height.source_size);
  const int64_t source_pitch = shape_.x_pitch(), result_pitch = shape_.y_pitch();
  TapRow* end = rows;
  for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
    const int64_t first_line = (image * depth.source_size + front + plane * depth.tap_step) * height.source_size + top;
    const int64_t first_row =
        (depth.weight_first + plane * depth.weight_step) * height.weight_size + height.weight_first;
    for (int64_t line = lines.begin; line < lines.end; ++line)
      *end++ = {source + (first_line + line * height.tap_step) * width.source_size * source_pitch + channels.begin,
                (first_row + line * height.weight_step) * width.weight_size};
  }
  const int64_t result_plane = image * depth.result_size + depth.result_first + z * depth.result_step;
  const int64_t result_line = result_plane * height.result_size + height.result_first + y * height.result_step;
  const int64_t at = result_line * width.result_size * result_pitch + channels.begin;
  const int64_t count = channels.end - channels.begin;
  return {.rows = {rows, end},
          .channels = count,
          .group = group_,
          .source_pitch = source_pitch,
          .result_pitch = result_pitch,
          .weights = weights + channels.begin * channel_weights(),
          .taps = kernel_taps(shape_.window),
          .result = result + at,
          .bias = epilogue.bias ? epilogue.bias + channels.begin : nullptr,
          .residual = epilogue.residual ? epilogue.residual + at : nullptr,
          .low = epilogue.low,
          .high = epilogue.high,
          .is_streamed = count == source_pitch && count == result_pitch};
}

void Depthwise::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                    float* scratch) const {
  if (!weights_are_packed_) {
    float* const packed = scratch + threads_ * worker_floats();
    pack_weights(weights, packed);
    weights = packed;
  }
  // The pixels of several sweeps interleave, so they take turns at each line, which then leaves the cache only once.
  // The first sweep is the largest.
  const bool is_interleaved = sweeps_.size() > 1;
  const AxisSweep &depth = sweeps_[0][0], &height = sweeps_[0][1], &width = sweeps_[0][2];
  const int64_t lines = shape_.batch * depth.count * height.count;
  if (lines * width.count == 0) return;
  const int64_t products = width.count * channels_ * (channel_weights() + 2 * std::ssize(sweeps_));
  const int64_t blocks = block_count(lines);
  const double cycles = kCyclesPerProduct * static_cast<double>(products) / static_cast<double>(blocks);
  parallel_ranges(threads_, blocks * lines, cycles, [&](int64_t begin, int64_t end, int worker) {
    auto* const rows = reinterpret_cast<TapRow*>(scratch + worker * worker_floats());
    for (int64_t index = begin; index < end; ++index) {
      const int64_t line = index % lines, plane = line / height.count;
      const LinePlace place{.image = plane / depth.count, .z = plane % depth.count, .y = line % height.count};
      const Interval grains = part_of({0, ceil_div(channels_, grain_)}, blocks, index / lines);
      const Interval channels{grains.begin * grain_, std::min(channels_, grains.end * grain_)};
      for (size_t phase = 0; phase < sweeps_.size(); ++phase) {
        const Sweep& sweep = sweeps_[phase];
        if (place.z < sweep[0].count && place.y < sweep[1].count)
          kernels_[phase](line_at(sweep, place, channels, source, weights, result, epilogue, rows), sweep[2]);
      }
      if (epilogue.on_block && !is_interleaved)
        epilogue.on_block({line * width.count, width.count, channels.begin, channels.end - channels.begin}, worker);
    }
  });
  if (is_interleaved) visit_all_rows(epilogue, shape_.batch * input_pixels(shape_.window), channels_, threads_);
}

}  // namespace cotan::cpu

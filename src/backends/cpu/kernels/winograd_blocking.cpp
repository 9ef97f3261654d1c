// What Winograd convolution is estimated to cost, and from that its tile, its blocks and their sharing among threads.
//
//                            column part       column part
//                         ┌───────┬───────┬───────┬───────┐
//     depth block         │░░░░░░░│       │       │       │   filters: fetched again for each block of tiles
//                         └───────┴───────┴───────┴───────┘
//                  ┌────┐ ┌───────┬───────┬───────────────┐
//     tile block   │▒▒▒▒│ │▓▓▓▓▓▓▓│   →   │ another task  │   ▒ inputs and ▓ products stay in L2, for all points
//                  ├────┤ ├───────┴───────┼───────────────┤
//     tile block   │    │ │ another task  │ another task  │   many parts share one transform of the inputs
//                  └────┘ └───────────────┴───────────────┘
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/winograd.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// Tiles in a block. Fewer would stream the filters too fast for the outer caches.
constexpr int64_t kFewestTiles = 4 * kStripRows;
// Result channels that are finished together.
constexpr int64_t kWidestBlock = 128;
// A register tile fetches its sums and writes them back for each block of depth. At this depth that is a tenth of it.
constexpr int64_t kShallowBlock = 64;
// Two threads were measured to transform the same inputs as quickly as they share them.
constexpr int64_t kFewestSharers = 4;
// Filters are written a point apart, and the hardware prefetches about 32 such strides further. If that reached the
// next worker's buffers it would take their lines, which made a layer a quarter slower on Zen 3.
constexpr int64_t kSparePoints = 40;

/// Cycles for one vector at one point. They were measured with 8 lanes. A multiply-add takes no longer with 16, but the
/// rest wait for caches, which deliver no more bytes in a cycle.
struct Costs {
  explicit Costs(int64_t lanes) : traffic(std::max(1.0, static_cast<double>(lanes) / 8)) {}

  double traffic;
  double product = 0.55;
  double image = 4 * traffic;  ///< To transform it, in either direction.
  double fetch = 2 * traffic;  ///< To transform a filter's, or to fetch any from beyond L2.
};
constexpr double kCyclesToPlaceTile = 300;

}  // namespace

int winograd_tile(const ConvolutionShape& shape) {
  const auto fits = [](const WindowAxis& axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
  const auto& [depth, height, width] = shape.window;
  if (shape.groups != 1 || !is_flat(shape.window) || !fits(height) || !fits(width) || input_pixels(shape.window) == 0)
    return 0;
  const int64_t lanes = microkernels(active_isa()).lanes;
  const auto products = static_cast<double>(shape.batch * output_pixels(shape.window) * 9 * shape.in_channels);
  const double plain = Costs(lanes).product * products * static_cast<double>(ceil_div(shape.out_channels, lanes));
  const double small = Tiling(2, shape, ConvolutionPass::Forward).cycles(lanes);
  const double large = Tiling(4, shape, ConvolutionPass::Forward).cycles(lanes);
  // The plain algorithm rounds less, so it takes any close contest.
  if (std::min(small, large) >= 0.8 * plain || shape.in_channels < lanes) return 0;
  return large < small ? 4 : 2;
}

double Tiling::cycles(int64_t lanes) const {
  const Costs costs(lanes);
  const auto sources = static_cast<double>(source_channels), tiles = static_cast<double>(count);
  const auto vectors = static_cast<double>(ceil_div(result_channels, lanes));
  const double transformed = static_cast<double>(ceil_div(source_channels, lanes)) + vectors;
  const double for_each_point =
      sources * vectors * (costs.product * tiles + costs.fetch) + tiles * transformed * costs.image;
  return static_cast<double>(points()) * for_each_point + tiles * kCyclesToPlaceTile;
}

void Winograd::choose_channel_blocks() {
  const int64_t width = kernels_->panel_columns, sources = whole_lines(tiling_.source_channels);
  int64_t deepest = kDeepestBlock;
  if (transforms_late_) {
    // One panel's filters, at all points, take a quarter of L2. Wide panels may take half, so as not to be shallow.
    const auto fitting = [&](int64_t floats) { return whole_lines(ceil_div(floats, tiling_.points() * width)); };
    deepest = std::clamp(fitting(l2_floats() / 4), std::min(kShallowBlock, fitting(l2_floats() / 2)), kDeepestBlock);
  } else {
    block_panels_ = std::min(panels_, kWidestBlock / width);
  }
  depth_block_ = whole_lines(ceil_div(sources, ceil_div(sources, deepest)));
}

/// What one thread would take: blocks whose inputs and products fill three quarters of L2, or up to twice that.
int64_t Winograd::fewest_tile_blocks() const {
  if (transforms_late_) return 1;
  const int64_t channels = whole_lines(tiling_.source_channels) + block_panels_ * kernels_->panel_columns;
  const int64_t fitting = l2_floats() * 3 / 4 / (tiling_.points() * channels);
  return std::max<int64_t>(1, tiling_.count / std::clamp(fitting, kFewestTiles, kMostTiles / 2));
}

/// An estimate for the slowest thread.
double Winograd::grid_cycles(int64_t tile_blocks, int64_t column_parts, bool shares_inputs) const {
  const int64_t lanes = kernels_->lanes, panels = ceil_div(panels_, column_parts);
  const Costs costs(lanes);
  const double tiles = ceil_div(tiling_.count, tile_blocks), inputs = ceil_div(tiling_.source_channels, lanes);
  const double results = ceil_div(std::min(tiling_.result_channels, panels * kernels_->panel_columns), lanes);
  const double filters = results * static_cast<double>(tiling_.source_channels);

  double task = filters * (costs.product * tiles + costs.fetch) + tiles * results * costs.image;
  if (shares_inputs) {
    // A thread writes its share to lines that other cores had. Fetching the rest overlaps with the products.
    const double own_tiles = std::ceil(tiles / static_cast<double>(column_parts));
    task += inputs * (own_tiles * (costs.image + costs.fetch) + tiles * costs.fetch / 2);
  } else {
    task += inputs * tiles * costs.image;
  }
  const int64_t rounds = ceil_div(tile_blocks * column_parts, threads_);
  return task * static_cast<double>(tiling_.points() * rounds) + (shares_inputs ? kHandOffCycles : 0);
}

/// Tries each number of column parts, with as many blocks of tiles as then give every thread equal work.
void Winograd::share_among_threads() {
  const int64_t fewest = fewest_tile_blocks();
  // Parts are only for images that have no block for some thread, which also bounds the memory of shared inputs.
  const int64_t most_parts = fewest < threads_ ? std::min<int64_t>(panels_, threads_) : 1;
  double best = INFINITY;
  for (int64_t parts = 1; parts <= most_parts; ++parts) {
    const int64_t blocks = std::clamp<int64_t>(tiling_.count, 1, round_up(fewest * parts, threads_) / parts);
    for (const bool shares_inputs : {false, true}) {
      const double cycles = grid_cycles(blocks, parts, shares_inputs);
      if (cycles >= best || (shares_inputs && parts < kFewestSharers)) continue;
      best = cycles;
      tile_blocks_ = blocks, column_parts_ = parts, shares_inputs_ = shares_inputs;
    }
  }
}

void Winograd::lay_out_scratch() {
  const int64_t width = kernels_->panel_columns, points = tiling_.points(), sources = tiling_.source_channels;
  const int64_t tiles = ceil_div(tiling_.count, tile_blocks_);
  const int64_t point_stride = odd_lines(tiles * odd_lines(depth_block_));
  inputs_ = {.point_stride = point_stride, .block = depth_block_, .block_stride = points * point_stride};
  product_floats_ = odd_lines(tiles * block_panels_ * width);
  filter_floats_ = odd_lines(transforms_late_ ? depth_block_ * width : panels_ * sources * width);
  slot_floats_ = whole_lines(kVerdictFloats) + ceil_div(sources, depth_block_) * inputs_.block_stride;
  worker_floats_ = (shares_inputs_ ? 0 : slot_floats_) + points * product_floats_;
  if (transforms_late_) worker_floats_ += (points + (threads_ > 1 ? kSparePoints : 0)) * filter_floats_;
}

}  // namespace cotan::cpu

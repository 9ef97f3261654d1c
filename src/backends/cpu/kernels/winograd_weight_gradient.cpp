// Winograd convolution's weight gradient: for each point, a product whose depth is the tiles.
#include <algorithm>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/winograd.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// A block of channels, whose products for all points take under half of L2.
constexpr int64_t kBlockRows = 32, kBlockColumns = 32;
// Tiles in a chunk. All threads read a shared chunk, between two barriers; a thread's own chunk should stay near it.
constexpr int64_t kSharedChunk = 256, kOwnChunk = 64;
static_assert(kSharedChunk <= kMostMarkedTiles);
// A thread that would get no block of channels takes a part with as few tiles as this.
constexpr int64_t kShortestPart = 16;
// Input channels whose products are summed over the parts together.
constexpr int64_t kSummedRows = 4;
// Channels of x that lie together: one cache line for each tile.
constexpr int64_t kInputBlock = 16;
// A thread keeps products of its own if they are at most this many times the size of L2.
constexpr int64_t kOwnProducts = 2;

}  // namespace

WinogradWeightGradient::WinogradWeightGradient(int tile, const ConvolutionShape& shape, int threads)
    : tiling_(tile, shape, ConvolutionPass::Forward),
      kernels_(&microkernels(active_isa())),
      transforms_(&winograd_transforms(active_isa(), tile)),
      threads_(useful_threads(threads, tiling_.cycles(kernels_->lanes))),
      block_columns_(std::max(kBlockColumns, kernels_->panel_columns)) {
  const bool is_small = tiling_.points() * block_count() * block_floats() <= kOwnProducts * l2_floats();
  const int64_t fewest_tiles = block_count() < threads_ ? kShortestPart : kOwnChunk;
  const int64_t parts = std::min<int64_t>(threads_, tiling_.count / fewest_tiles);
  parts_ = is_small && parts >= std::min<int64_t>(threads_, block_count()) ? parts : 1;
  chunks_ = ceil_div(ceil_div(tiling_.count, parts_), parts_ > 1 ? kOwnChunk : kSharedChunk);
  keeps_products_ = parts_ * chunks_ > 1;
  const auto layout = [&](int64_t channels, int64_t block) {
    const int64_t block_stride = odd_lines(ceil_div(tiling_.count, parts_ * chunks_) * block);
    return PointLayout{odd_lines(ceil_div(channels, block) * block_stride), block, block_stride};
  };
  inputs_ = layout(tiling_.source_channels, kInputBlock);
  gradients_ = layout(tiling_.result_channels, kernels_->panel_columns);
}

int64_t WinogradWeightGradient::block_floats() const { return odd_lines(kBlockRows * block_columns_); }

int64_t WinogradWeightGradient::block_count() const {
  return ceil_div(tiling_.source_channels, kBlockRows) * ceil_div(tiling_.result_channels, block_columns_);
}

WinogradWeightGradient::Block WinogradWeightGradient::block_at(int64_t index) const {
  const int64_t down = ceil_div(tiling_.source_channels, kBlockRows);
  const int64_t row = index % down * kBlockRows, column = index / down * block_columns_;
  return {row, std::min(kBlockRows, tiling_.source_channels - row), column,
          std::min(block_columns_, tiling_.result_channels - column)};
}

int64_t WinogradWeightGradient::part_floats() const {
  const int64_t blocks = keeps_products_ ? block_count() : threads_;
  return tiling_.points() * (inputs_.point_stride + gradients_.point_stride + blocks * block_floats());
}

int64_t WinogradWeightGradient::scratch_floats() const {
  constexpr int64_t kRecordBytes = 2 * sizeof(TileSizes) + sizeof(bool);
  return parts_ * part_floats() + ceil_div(tiling_.count * kRecordBytes, sizeof(float));
}

WinogradWeightGradient::Records WinogradWeightGradient::records_of(float* scratch) const {
  auto* const sizes = reinterpret_cast<TileSizes*>(scratch + parts_ * part_floats());
  return {sizes, sizes + tiling_.count, reinterpret_cast<bool*>(sizes + 2 * tiling_.count)};
}

WinogradWeightGradient::Buffers WinogradWeightGradient::buffers_of(float* scratch, int64_t part) const {
  float *inputs = scratch + part * part_floats(), *gradients = inputs + tiling_.points() * inputs_.point_stride;
  return {inputs, gradients, gradients + tiling_.points() * gradients_.point_stride};
}

void WinogradWeightGradient::run(const float* x, const float* dy, float* dweights, float* scratch) const {
  const int64_t block_stride = tiling_.points() * block_floats();
  const int sharers = parts_ > 1 ? 1 : threads_;
  const Records records = records_of(scratch);
  parallel_for(threads_, parts_, [&](int64_t part, int) {
    const Buffers buffers = buffers_of(scratch, part);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const Interval tiles = part_of({0, tiling_.count}, parts_ * chunks_, part * chunks_ + chunk);
      transform(x, dy, tiles, buffers, records, sharers);
      leave_out_outliers(tiles, buffers, records);
      parallel_for(sharers, block_count(), [&](int64_t block, int worker) {
        float* products = buffers.products + (keeps_products_ ? block : worker) * block_stride;
        multiply(buffers, tiles.end - tiles.begin, block_at(block), chunk > 0, products);
        if (!keeps_products_) finish(products, block_at(block), dweights);
      });
    }
  });
  const int64_t rows = block_count() < threads_ ? kSummedRows : kBlockRows, pieces = kBlockRows / rows;
  parallel_for(threads_, keeps_products_ ? block_count() * pieces : 0, [&](int64_t task, int) {
    Block block = block_at(task / pieces);
    const int64_t skipped = task % pieces * rows, at = skipped * round_up(block.columns, kernels_->lanes);
    block.first_row += skipped, block.rows = std::min(rows, block.rows - skipped);
    finish(buffers_of(scratch, 0).products + task / pieces * block_stride + at, block, dweights);
  });
  if (std::none_of(records.is_direct, records.is_direct + tiling_.count, std::identity())) return;
  parallel_for(threads_, ceil_div(tiling_.source_channels, kFiltersAtOnce), [&](int64_t run, int) {
    const Interval channels{run * kFiltersAtOnce, std::min(tiling_.source_channels, (run + 1) * kFiltersAtOnce)};
    for (int64_t tile = 0; tile < tiling_.count; ++tile)
      if (records.is_direct[tile]) add_directly(x, dy, tile, channels, dweights);
  });
}

void WinogradWeightGradient::transform(const float* x, const float* dy, Interval tiles, const Buffers& buffers,
                                       const Records& records, int threads) const {
  const int64_t sources = tiling_.source_channels, results = tiling_.result_channels;
  const auto cycles = static_cast<double>(tiling_.points() * (sources + results)) / 2;
  parallel_ranges(threads, tiles.end - tiles.begin, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t tile = tiles.begin + index;
      const TilePlace source = tiling_.source_place(tile), result = tiling_.result_place(tile);
      float largest = transforms_->input(x, source, sources, buffers.inputs + index * inputs_.block, inputs_);
      records.inputs[tile] = measure_tile(*transforms_, x, source, largest);
      largest =
          transforms_->output_gradient(dy, result, results, buffers.gradients + index * gradients_.block, gradients_);
      records.gradients[tile] = measure_tile(*transforms_, dy, result, largest);
    }
  });
}

/// Marks the chunk's tiles that must be added directly, and puts zeros in their place.
void WinogradWeightGradient::leave_out_outliers(Interval tiles, const Buffers& buffers, const Records& records) const {
  std::fill(records.is_direct + tiles.begin, records.is_direct + tiles.end, false);
  for (int64_t first = tiles.begin, end = 0; first < tiles.end; first = end) {
    end = std::min(tiles.end, round_up(first + 1, tiling_.down * tiling_.across));
    for (const TileSizes* sizes : {records.inputs, records.gradients})
      mark_outliers({sizes + first, sizes + end}, records.is_direct + first);
  }
  constexpr TilePlace kOutside{};
  for (int64_t index = 0; index < tiles.end - tiles.begin; ++index) {
    if (!records.is_direct[tiles.begin + index]) continue;
    transforms_->input(nullptr, kOutside, tiling_.source_channels, buffers.inputs + index * inputs_.block, inputs_);
    transforms_->output_gradient(nullptr, kOutside, tiling_.result_channels,
                                 buffers.gradients + index * gradients_.block, gradients_);
  }
}

void WinogradWeightGradient::multiply(const Buffers& buffers, int64_t tiles, const Block& block, bool adds,
                                      float* products) const {
  const int64_t columns = round_up(block.columns, kernels_->lanes), width = gradients_.block;
  int64_t input_rows[kBlockRows], product_rows[kBlockRows], depth[kSharedChunk];
  IndexMap{{tiling_.source_channels, inputs_.block_stride}, {kInputBlock, 1}}.fill(block.first_row, block.rows,
                                                                                   input_rows);
  IndexMap{{block.rows, columns}}.fill(0, block.rows, product_rows);
  IndexMap{{tiles, kInputBlock}}.fill(0, tiles, depth);
  Lookahead lookahead;
  BlockProduct product{.rows = block.rows,
                       .columns = columns,
                       .depth = tiles,
                       .a_rows = input_rows,
                       .a_depth = depth,
                       .b_panel_stride = gradients_.block_stride,
                       .b_depth_stride = width,
                       .c_rows = product_rows,
                       .lookahead = &lookahead};
  for (int64_t point = 0; point < tiling_.points(); ++point) {
    product.a = buffers.inputs + point * inputs_.point_stride;
    product.b =
        buffers.gradients + point * gradients_.point_stride + block.first_column / width * gradients_.block_stride;
    product.c = products + point * block_floats();
    product.addend = adds ? product.c : nullptr;
    lookahead.cover(product.b + gradients_.point_stride, ceil_div(columns, width), gradients_.block_stride,
                    tiles * width, tiles);
    kernels_->multiply(product);
  }
}

/// Turns a block's products, summed over the parts, into filters.
void WinogradWeightGradient::finish(const float* products, const Block& block, float* dweights) const {
  const int64_t width = round_up(block.columns, kernels_->lanes), row_floats = tiling_.source_channels * 9;
  alignas(kCacheLineBytes) float taps[kFiltersAtOnce * 9 * kWidestPanel];
  for (int64_t first = 0; first < block.rows; first += kFiltersAtOnce) {
    const int64_t count = std::min(kFiltersAtOnce, block.rows - first);
    for (int64_t part = 0; part < parts_; ++part)
      transforms_->filter_gradient(products + part * part_floats() + first * width, block_floats(), count, width,
                                   part > 0, taps);
    kernels_->transpose(taps, width, count * 9, block.columns,
                        dweights + block.first_column * row_floats + (block.first_row + first) * 9, row_floats);
  }
}

}  // namespace cotan::cpu

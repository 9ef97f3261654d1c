// 3x3 convolution of stride 1 by Winograd's minimal filtering, F(4x4, 3x3) or F(2x2, 3x3).
//
// A tile of 4x4 results needs 6x6 inputs. Once those and the filters are transformed, it takes 36 products for each
// pair of channels, not 144: one matrix product for each of the 36 points. A tile with a NaN, an infinity or an outlier
// takes the plain sum instead, so that the value reaches only the results that depend on it.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/half_microkernel.h"
#include "backends/cpu/kernels/winograd_outliers.h"
#include "backends/cpu/kernels/winograd_transforms.h"

namespace cotan::cpu {

/// The side of the tile that is quickest, or 0 if the plain algorithm is quicker or is the only one that applies.
int winograd_tile(const ConvolutionShape& shape);

/// Source channels whose taps are on the stack at a time, on their way into or out of the filter transform.
inline constexpr int64_t kFiltersAtOnce = 16;

/// Cuts a batch of images into tiles, numbered in row-major order.
struct Tiling {
  Tiling(int tile, const ConvolutionShape& shape, ConvolutionPass pass);
  int64_t points() const { return (tile + 2) * (tile + 2); }
  /// An estimate for one core.
  double cycles(int64_t lanes) const;
  /// Where a tile reads its source, and where its results lie.
  TilePlace source_place(int64_t index) const;
  TilePlace result_place(int64_t index) const;

  int tile;
  WindowAxis height, width;
  int64_t source_channels, result_channels, source_pitch, result_pitch, down, across, count;
};

/// The windows of one tile's results as a matrix, [results, (channel, tap)], for a few channels at a time.
struct TileWindows {
  static constexpr int64_t kMostResults = 16, kRowFloats = kFiltersAtOnce * 9;

  TileWindows(const Tiling& tiling, int64_t tile);
  /// With `flips`, each window is turned half round.
  void gather(const float* source, Interval channels, bool flips);

  TilePlace source_place, result_place;
  int64_t count = 0;
  int64_t results[kMostResults];  // where each result's first channel is
  alignas(kCacheLineBytes) float values[kMostResults * kRowFloats];
};

class Winograd {
 public:
  Winograd(int tile, const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, DType weight_type,
           int threads);
  const char* name() const;
  int64_t scratch_floats() const;
  int64_t packed_floats() const;
  void pack_weights(const void* weights, float* packed) const;
  void unpack_weights(const float* packed, void* weights) const;
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, float* scratch) const;

 private:
  static constexpr int64_t kMostTiles = 16 * kStripRows;  // in a block
  static constexpr int64_t kDeepestBlock = 512;           // a strip of inputs then stays in L1
  static constexpr int64_t kVerdictFloats = kMostTiles * sizeof(TileVerdict) / sizeof(float);

  /// The scratch memory of one task. The first two are for its block of tiles, and other tasks may share them.
  struct Buffers {
    TileVerdict* verdicts;
    float *inputs, *products, *filters;
  };

  /// What `run` was given.
  struct Operands {
    const float *source, *weights;
    float* result;
    const Epilogue& epilogue;
  };

  // In winograd_blocking.cpp
  void choose_channel_blocks();
  int64_t fewest_tile_blocks() const;
  double grid_cycles(int64_t tile_blocks, int64_t column_parts, bool shares_inputs) const;
  void share_among_threads();
  void lay_out_scratch();

  int64_t buffer_floats() const {
    return threads_ * worker_floats_ + (shares_inputs_ ? tile_blocks_ * slot_floats_ : 0);
  }
  Buffers buffers_of(float* scratch, int64_t tile_block, int worker) const;
  void transform_inputs(const float* source, Interval tiles, int64_t first_of_block, const Buffers& buffers) const;
  void transform_all_inputs(const float* source, float* scratch) const;
  int64_t runs() const { return ceil_div(tiling_.source_channels, kFiltersAtOnce); }
  int64_t sizes_offset() const;
  int64_t taps_offset() const;
  int64_t taps_position(int64_t panel, int64_t channel) const;
  int64_t weight_offset(int64_t source_channel, int64_t result_channel) const;
  void pack_taps(const void* weights, int64_t panel, Interval channels, void* taps) const;
  const float* taps_in_f32(const float* packed, int64_t panel, Interval channels, float* buffer) const;
  void transform_filters(const float* weights, int64_t panel, Interval channels, float* points, int64_t point_stride,
                         TapSizes& sizes) const;
  TapSizes packed_sizes(const float* packed, Interval entries) const;
  void look_ahead(const float* weights, Interval panels, int64_t next_panel, int64_t first_channel, int64_t point,
                  Lookahead& lookahead) const;
  TapSizes multiply(const Buffers& buffers, const float* weights, int64_t tiles, Interval panels,
                    int64_t next_panel) const;
  void finish(const Operands& operands, const float* products, Interval tiles, const TileVerdict* verdicts,
              bool has_wild_filters, Interval panels, int worker) const;
  BlockProduct into_results(const Operands& operands, const TileWindows& windows, Interval panels) const;
  void sum_directly(const Operands& operands, int64_t tile, Interval panels) const;
  void clear_empty(const Operands& operands, int64_t tile, const TileVerdict& verdict, Interval panels) const;

  Tiling tiling_;
  const Microkernels* kernels_;
  const HalfMicrokernels* half_kernels_;  // null if the weights are f32
  const WinogradTransforms* transforms_;
  DType weight_type_;
  bool is_forward_, weights_are_packed_;
  /// With few tiles, transforming each block of filters in cache costs less than fetching it four times the size.
  bool transforms_late_;
  int threads_;
  int64_t panels_, block_panels_ = 1, depth_block_ = 0;
  /// A task is a block of tiles and a part of the panels.
  int64_t tile_blocks_ = 1, column_parts_ = 1;
  bool shares_inputs_ = false;  // they are transformed beforehand, once for all parts
  PointLayout inputs_{};
  int64_t product_floats_ = 0, filter_floats_ = 0;  // for one point
  int64_t slot_floats_ = 0,
          worker_floats_ = 0;  // for a block's verdicts and inputs; for all that a worker has to itself
};

/// Transforms x and dy, multiplies them point by point over all tiles, and transforms the products back into filters.
class WinogradWeightGradient {
 public:
  WinogradWeightGradient(int tile, const ConvolutionShape& shape, int threads);
  const char* name() const { return tiling_.tile == 4 ? "winograd 4x4" : "winograd 2x2"; }
  int64_t scratch_floats() const;
  void run(const float* x, const float* dy, float* dweights, float* scratch) const;

 private:
  /// A rectangle of input and output channels.
  struct Block {
    int64_t first_row, rows, first_column, columns;
  };

  /// The scratch memory of one run of tiles.
  struct Buffers {
    float *inputs, *gradients, *products;
  };

  /// What is known of every tile, in scratch memory.
  struct Records {
    TileSizes *inputs, *gradients;
    bool* is_direct;
  };

  int64_t block_floats() const;
  int64_t block_count() const;
  int64_t part_floats() const;
  Block block_at(int64_t index) const;
  Buffers buffers_of(float* scratch, int64_t part) const;
  Records records_of(float* scratch) const;
  void transform(const float* x, const float* dy, Interval tiles, const Buffers& buffers, const Records& records,
                 int threads) const;
  void leave_out_outliers(Interval tiles, const Buffers& buffers, const Records& records) const;
  void add_directly(const float* x, const float* dy, int64_t tile, Interval channels, float* dweights) const;
  void multiply(const Buffers& buffers, int64_t tiles, const Block& block, bool adds, float* products) const;
  void finish(const float* products, const Block& block, float* dweights) const;

  Tiling tiling_;
  const Microkernels* kernels_;
  const WinogradTransforms* transforms_;
  int threads_;
  int64_t block_columns_;
  /// With few channels each thread takes a part of the tiles, and keeps its own products. Otherwise there is one part,
  /// and threads share its blocks. A part's tiles are transformed a chunk at a time.
  int64_t parts_, chunks_;
  bool keeps_products_;  // of every block, since they outlast a task
  PointLayout inputs_, gradients_;
};

}  // namespace cotan::cpu

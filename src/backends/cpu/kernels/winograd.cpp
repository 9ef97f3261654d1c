// Runs Winograd convolution a block at a time: transform some tiles, multiply point by point, transform back.
#include "backends/cpu/kernels/winograd.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// Up to this many tiles in all, filters are transformed as they are needed.
constexpr int64_t kLateTiles = 32;

/// Into L2. The floats may lie beyond their array.
void prefetch(const float* first, int64_t count) {
  for (size_t byte = 0; byte < count * sizeof(float); byte += kCacheLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(first) + byte), 0, 2);
}

WindowAxis reversed(const WindowAxis& axis) { return {axis.output, axis.input, 3, 1, 1, 2 - axis.pad_before}; }

/// An axis of an image, whose first tile starts `shift` pixels before it.
struct TiledAxis {
  int64_t size, shift = 0;
};

TilePlace place_at(const Tiling& tiling, int64_t index, TiledAxis height, TiledAxis width, int64_t side, int64_t pitch,
                   int64_t channels) {
  const int64_t column = index % tiling.across, row = index / tiling.across % tiling.down;
  const int64_t top = row * tiling.tile - height.shift, left = column * tiling.tile - width.shift;
  int64_t ahead = tiling.tile;
  if (column + 1 == tiling.across) {
    const int64_t lines = row + 1 == tiling.down ? height.size - row * tiling.tile : tiling.tile;
    ahead = lines * width.size - column * tiling.tile;
  }
  return {.corner = ((index / tiling.across / tiling.down * height.size + top) * width.size + left) * pitch,
          .row_stride = width.size * pitch,
          .column_stride = pitch,
          .rows = steps_inside(top, 1, side, height.size),
          .columns = steps_inside(left, 1, side, width.size),
          .channels = channels,
          .ahead = ahead * pitch};
}

}  // namespace

Tiling::Tiling(int tile, const ConvolutionShape& shape, ConvolutionPass pass)
    : tile(tile),
      height(shape.window[1]),
      width(shape.window[2]),
      source_channels(shape.in_channels),
      result_channels(shape.out_channels),
      source_pitch(shape.x_pitch()),
      result_pitch(shape.y_pitch()) {
  if (pass == ConvolutionPass::InputGradient) {
    height = reversed(height), width = reversed(width);
    std::swap(source_channels, result_channels), std::swap(source_pitch, result_pitch);
  }
  down = ceil_div(height.output, tile), across = ceil_div(width.output, tile);
  count = shape.batch * down * across;
}

TilePlace Tiling::source_place(int64_t index) const {
  return place_at(*this, index, {.size = height.input, .shift = height.pad_before},
                  {.size = width.input, .shift = width.pad_before}, tile + 2, source_pitch, source_channels);
}

TilePlace Tiling::result_place(int64_t index) const {
  return place_at(*this, index, {.size = height.output}, {.size = width.output}, tile, result_pitch, result_channels);
}

Winograd::Winograd(int tile, const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed,
                   DType weight_type, int threads)
    : tiling_(tile, shape, pass),
      kernels_(&microkernels(active_isa())),
      half_kernels_(weight_type == DType::F32 ? nullptr : &half_microkernels(active_isa(), weight_type)),
      transforms_(&winograd_transforms(active_isa(), tile)),
      weight_type_(weight_type),
      is_forward_(pass == ConvolutionPass::Forward),
      weights_are_packed_(weights_are_packed),
      transforms_late_(tiling_.count <= kLateTiles),
      threads_(useful_threads(threads, tiling_.cycles(kernels_->lanes))),
      panels_(ceil_div(tiling_.result_channels, kernels_->panel_columns)) {
  choose_channel_blocks();
  share_among_threads();
  lay_out_scratch();
}

const char* Winograd::name() const {
  if (transforms_late_) return tiling_.tile == 4 ? "winograd 4x4, late" : "winograd 2x2, late";
  return tiling_.tile == 4 ? "winograd 4x4" : "winograd 2x2";
}

int64_t Winograd::scratch_floats() const {
  return buffer_floats() + (weights_are_packed_ || transforms_late_ ? 0 : packed_floats());
}

Winograd::Buffers Winograd::buffers_of(float* scratch, int64_t tile_block, int worker) const {
  float* const own = scratch + worker * worker_floats_;
  float* const slot = shares_inputs_ ? scratch + threads_ * worker_floats_ + tile_block * slot_floats_ : own;
  float* const products = shares_inputs_ ? own : own + slot_floats_;
  return {.verdicts = reinterpret_cast<TileVerdict*>(slot),
          .inputs = slot + whole_lines(kVerdictFloats),
          .products = products,
          .filters = products + tiling_.points() * product_floats_};
}

// Packed filters have three parts:
//
//   points   [points][panels, source channels, width], unless they are transformed late
//   sizes    a `TapSizes` for each panel, and then for each run of source channels in each, which those are made from
//   taps     [panels, source channels, 9, width] in the weights' own type, for late transforms and direct sums, unless
//            the plain weights are given
int64_t Winograd::sizes_offset() const { return transforms_late_ ? 0 : tiling_.points() * filter_floats_; }
int64_t Winograd::taps_offset() const { return sizes_offset() + whole_lines(panels_ * (1 + runs()) * 9); }
int64_t Winograd::packed_floats() const { return weights_are_packed_ ? taps_position(panels_, 0) : taps_offset(); }

/// Where the taps of a source channel start, counting in floats.
int64_t Winograd::taps_position(int64_t panel, int64_t channel) const {
  const int64_t elements = (panel * tiling_.source_channels + channel) * 9 * kernels_->panel_columns;
  return taps_offset() + (half_kernels_ ? elements / 2 : elements);
}

/// Where a filter is in the plain weights. For the input gradient the channels swap roles.
int64_t Winograd::weight_offset(int64_t source_channel, int64_t result_channel) const {
  return 9 * (is_forward_ ? result_channel * tiling_.source_channels + source_channel
                          : source_channel * tiling_.result_channels + result_channel);
}

/// Writes [channels, 9, width].
void Winograd::pack_taps(const void* weights, int64_t panel, Interval channels, void* taps) const {
  const int64_t width = kernels_->panel_columns, depth = (channels.end - channels.begin) * 9;
  int64_t offsets[kFiltersAtOnce * 9];
  for (int64_t k = 0; k < depth; k += 9)
    std::iota(offsets + k, offsets + k + 9, weight_offset(channels.begin + k / 9, panel * width));
  const int64_t columns = std::min(width, tiling_.result_channels - panel * width), stride = weight_offset(0, 1);
  if (half_kernels_)
    return half_kernels_->pack({static_cast<const uint16_t*>(weights), offsets, depth, columns, stride},
                               static_cast<uint16_t*>(taps), 0);
  if (columns < width) std::fill_n(static_cast<float*>(taps), depth * width, 0.f);
  kernels_->pack({static_cast<const float*>(weights), offsets, depth, columns, stride}, static_cast<float*>(taps), 0);
}

/// The stored taps of a few channels: where they are, or widened into `buffer`.
const float* Winograd::taps_in_f32(const float* packed, int64_t panel, Interval channels, float* buffer) const {
  const float* const taps = packed + taps_position(panel, channels.begin);
  if (!half_kernels_) return taps;
  half_kernels_->widen(reinterpret_cast<const uint16_t*>(taps),
                       (channels.end - channels.begin) * 9 * kernels_->panel_columns, buffer);
  return buffer;
}

void Winograd::unpack_weights(const float* packed, void* weights) const {
  const int64_t width = kernels_->panel_columns, bytes = static_cast<int64_t>(size_of(weight_type_));
  for (int64_t result = 0; result < tiling_.result_channels; ++result) {
    for (int64_t source = 0; source < tiling_.source_channels; ++source) {
      const char* const taps = reinterpret_cast<const char*>(packed + taps_position(result / width, source));
      char* const filter = static_cast<char*>(weights) + weight_offset(source, result) * bytes;
      for (int tap = 0; tap < 9; ++tap)
        std::memcpy(filter + tap * bytes, taps + (tap * width + result % width) * bytes, bytes);
    }
  }
}

/// From the plain weights.
void Winograd::transform_filters(const float* weights, int64_t panel, Interval channels, float* points,
                                 int64_t point_stride, TapSizes& sizes) const {
  const int64_t width = kernels_->panel_columns;
  alignas(kCacheLineBytes) float taps[kFiltersAtOnce * 9 * kWidestPanel];
  for (int64_t first = channels.begin; first < channels.end; first += kFiltersAtOnce) {
    const int64_t count = std::min(kFiltersAtOnce, channels.end - first);
    pack_taps(weights, panel, {first, first + count}, taps);
    transforms_->measure_taps(taps, count, width, sizes.data());
    transforms_->filter(taps, DType::F32, count, width, !is_forward_, points + (first - channels.begin) * width,
                        point_stride);
  }
}

void Winograd::pack_weights(const void* weights, float* packed) const {
  const int64_t sources = tiling_.source_channels, width = kernels_->panel_columns;
  const auto cycles = static_cast<double>(kFiltersAtOnce * width * tiling_.points()) / 2;
  parallel_ranges(threads_, panels_ * runs(), cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t panel = index / runs(), first = index % runs() * kFiltersAtOnce,
                    at = (panel * sources + first) * width;
      const Interval channels{first, std::min(sources, first + kFiltersAtOnce)};
      TapSizes sizes{};
      if (weights_are_packed_) {
        pack_taps(weights, panel, channels, packed + taps_position(panel, first));
        alignas(kCacheLineBytes) float buffer[kFiltersAtOnce * 9 * kWidestPanel];
        const float* const taps = taps_in_f32(packed, panel, channels, buffer);
        transforms_->measure_taps(taps, channels.end - first, width, sizes.data());
        if (!transforms_late_)
          transforms_->filter(taps, DType::F32, channels.end - first, width, !is_forward_, packed + at, filter_floats_);
      } else {
        transform_filters(static_cast<const float*>(weights), panel, channels, packed + at, filter_floats_, sizes);
      }
      std::ranges::copy(sizes, packed + sizes_offset() + (panels_ + index) * 9);
    }
  });
  for (int64_t panel = 0; panel < panels_; ++panel) {
    const int64_t first = panels_ + panel * runs();
    std::ranges::copy(packed_sizes(packed, {first, first + runs()}), packed + sizes_offset() + panel * 9);
  }
}

/// The largest over some of the stored entries.
TapSizes Winograd::packed_sizes(const float* packed, Interval entries) const {
  TapSizes sizes{};
  const float* const stored = packed + sizes_offset();
  for (int64_t index = entries.begin; index < entries.end; ++index)
    for (int tap = 0; tap < 9; ++tap) sizes[tap] = std::max(sizes[tap], stored[index * 9 + tap]);
  return sizes;
}

void Winograd::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                   float* scratch) const {
  const Operands operands{source, weights, result, epilogue};
  if (!weights_are_packed_ && !transforms_late_) {
    pack_weights(weights, scratch + buffer_floats());
    weights = scratch + buffer_floats();
  }
  if (shares_inputs_) transform_all_inputs(source, scratch);
  parallel_for(threads_, tile_blocks_ * column_parts_, [&](int64_t task, int worker) {
    const Interval tiles = part_of({0, tiling_.count}, tile_blocks_, task / column_parts_);
    const Interval panels = part_of({0, panels_}, column_parts_, task % column_parts_);
    const Buffers buffers = buffers_of(scratch, task / column_parts_, worker);
    if (!shares_inputs_) transform_inputs(source, tiles, tiles.begin, buffers);
    const int64_t blocks = ceil_div(panels.end - panels.begin, block_panels_);
    for (int64_t block = 0; block < blocks; ++block) {
      const Interval part = part_of(panels, blocks, block);
      const int64_t next_panel = part.end < panels.end ? part.end : panels.begin;
      const TapSizes sizes = multiply(buffers, weights, tiles.end - tiles.begin, part, next_panel);
      finish(operands, buffers.products, tiles, buffers.verdicts, has_outlier(sizes), part, worker);
    }
  });
}

/// Also judges the tiles, which are all of one block.
void Winograd::transform_inputs(const float* source, Interval tiles, int64_t first_of_block,
                                const Buffers& buffers) const {
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const TilePlace place = tiling_.source_place(tile);
    float* const points = buffers.inputs + (tile - first_of_block) * odd_lines(depth_block_);
    const float largest = transforms_->input(source, place, tiling_.source_channels, points, inputs_);
    buffers.verdicts[tile - first_of_block] = judge_tile(*transforms_, tiling_, tile, source, place, largest);
  }
}

/// The threads that will share a block each transform some of it.
void Winograd::transform_all_inputs(const float* source, float* scratch) const {
  parallel_for(threads_, tile_blocks_ * column_parts_, [&](int64_t task, int worker) {
    const Interval block = part_of({0, tiling_.count}, tile_blocks_, task / column_parts_);
    transform_inputs(source, part_of(block, column_parts_, task % column_parts_), block.begin,
                     buffers_of(scratch, task / column_parts_, worker));
  });
}

/// Has the next point's filters prefetched or, if they are transformed late, this point's share of the next block's
/// taps.
void Winograd::look_ahead(const float* weights, Interval panels, int64_t next_panel, int64_t first_channel,
                          int64_t point, Lookahead& lookahead) const {
  const int64_t width = kernels_->panel_columns, sources = tiling_.source_channels, points = tiling_.points();
  const int64_t depth = std::min(depth_block_, sources - first_channel), panel_count = panels.end - panels.begin;
  int64_t panel = panels.begin;
  if (transforms_late_ || ++point == points) {
    first_channel += depth;
    if (first_channel == sources) first_channel = 0, panel = next_panel;
  }
  const int64_t channels = std::min(depth_block_, sources - first_channel),
                at = (panel * sources + first_channel) * width;
  if (!transforms_late_)
    return lookahead.cover(weights + point % points * filter_floats_ + at, panel_count, sources * width,
                           channels * width, depth);
  if (weights_are_packed_) {
    const Interval share =
        part_of({taps_position(panel, first_channel), taps_position(panel, first_channel + channels)}, points, point);
    return lookahead.cover(weights + share.begin, 1, 0, share.end - share.begin, depth);
  }
  const Interval summed{first_channel, first_channel + channels},
      kept{panel * width, std::min(panel * width + width, tiling_.result_channels)};
  const Interval rows = part_of(is_forward_ ? kept : summed, points, point), run = is_forward_ ? summed : kept;
  const int64_t row_floats = 9 * (is_forward_ ? sources : tiling_.result_channels);
  lookahead.cover(weights + rows.begin * row_floats + run.begin * 9, rows.end - rows.begin, row_floats,
                  (run.end - run.begin) * 9, depth);
}

/// Gives the sizes of the filters' taps.
TapSizes Winograd::multiply(const Buffers& buffers, const float* weights, int64_t tiles, Interval panels,
                            int64_t next_panel) const {
  const int64_t width = kernels_->panel_columns, sources = tiling_.source_channels, points = tiling_.points();
  int64_t input_rows[kMostTiles], product_rows[kMostTiles], channels[kDeepestBlock];
  IndexMap{{tiles, odd_lines(depth_block_)}}.fill(0, tiles, input_rows);
  IndexMap{{tiles, block_panels_ * width}}.fill(0, tiles, product_rows);
  IndexMap{{depth_block_, 1}}.fill(0, std::min(depth_block_, sources), channels);
  Lookahead lookahead;
  BlockProduct product{.rows = tiles,
                       .columns = std::min(panels.end * width, tiling_.result_channels) - panels.begin * width,
                       .a_rows = input_rows,
                       .a_depth = channels,
                       .b_panel_stride = sources * width,
                       .b_depth_stride = width,
                       .c_rows = product_rows,
                       .a_is_contiguous = true,
                       .lookahead = &lookahead};
  product.columns = round_up(product.columns, kernels_->lanes);  // the padding is zero, and whole vectors are quicker
  TapSizes sizes = transforms_late_ && !weights_are_packed_ ? TapSizes{} : packed_sizes(weights, panels);
  for (int64_t first = 0; first < sources; first += depth_block_) {
    product.depth = std::min(depth_block_, sources - first);
    const int64_t at = (panels.begin * sources + first) * width;
    const float* filters = transforms_late_ ? buffers.filters : weights + at;
    if (transforms_late_ && weights_are_packed_)
      transforms_->filter(weights + taps_position(panels.begin, first), weight_type_, product.depth, width,
                          !is_forward_, buffers.filters, filter_floats_);
    else if (transforms_late_)
      transform_filters(weights, panels.begin, {first, first + product.depth}, buffers.filters, filter_floats_, sizes);
    for (int64_t point = 0; point < points; ++point) {
      product.a = buffers.inputs + first / depth_block_ * inputs_.block_stride + point * inputs_.point_stride;
      product.b = filters + point * filter_floats_;
      product.c = buffers.products + point * product_floats_;
      product.addend = first > 0 ? product.c : nullptr;
      look_ahead(weights, panels, next_panel, first, point, lookahead);
      if (shares_inputs_) prefetch(product.a + inputs_.point_stride, tiles * odd_lines(depth_block_));
      kernels_->multiply(product);
    }
  }
  return sizes;
}

void Winograd::finish(const Operands& operands, const float* products, Interval tiles, const TileVerdict* verdicts,
                      bool has_wild_filters, Interval panels, int worker) const {
  const Epilogue& epilogue = operands.epilogue;
  const int64_t width = kernels_->panel_columns, channels = tiling_.result_channels;
  const int64_t first = panels.begin * width, columns = std::min(panels.end * width, channels) - first;
  Epilogue shifted = epilogue;
  if (epilogue.bias) shifted.bias += first;
  if (epilogue.residual) shifted.residual += first;
  int64_t pixels = 0;  // along the current row of tiles, finished but not yet reported
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, products += block_panels_ * width) {
    const TilePlace place = tiling_.result_place(tile);
    const TileVerdict& verdict = verdicts[tile - tiles.begin];
    if (verdict.is_direct || has_wild_filters) {
      sum_directly(operands, tile, panels);
    } else {
      transforms_->output(products, product_floats_, columns, shifted, place, operands.result + first);
      if (verdict.empty.any()) clear_empty(operands, tile, verdict, panels);
    }
    pixels += place.columns.end;
    if (!epilogue.on_block || ((tile + 1) % tiling_.across != 0 && tile + 1 != tiles.end)) continue;
    const int64_t start = place.corner / place.column_stride + place.columns.end - pixels;
    if (pixels == tiling_.width.output)
      epilogue.on_block({start, place.rows.end * pixels, first, columns}, worker);
    else
      for (int64_t row = 0; row < place.rows.end; ++row)
        epilogue.on_block({start + row * tiling_.width.output, pixels, first, columns}, worker);
    pixels = 0;
  }
}

}  // namespace cotan::cpu

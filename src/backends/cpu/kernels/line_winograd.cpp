// Transforms a block of tiles, multiplies it point by point with one panel of filters after another, and transforms
// back.
#include "backends/cpu/kernels/line_winograd.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels/winograd_outliers.h"

namespace cotan::cpu {
namespace {

// Tiles in a block. Transforming the filters costs as much as multiplying by three tiles, and each block does it again.
constexpr int64_t kMostTiles = 16 * kStripRows;
// A run of tiles on a line transforms those after it too, for the later pieces. Runs of this length make that cheap.
constexpr int64_t kShortestRun = 8;
// Bounds on the depth of one product. A shallower one would spend too long on its sums in memory.
constexpr int64_t kShallowest = 128, kDeepest = 256;
// Result channels that are finished together: a few cache lines of each pixel.
constexpr int64_t kWidestBlock = kWidestPanel;
// With fewer blocks for each thread, those that do not share out evenly are cut by columns too.
constexpr int64_t kBlocksPerThread = 4;
// Measured cycles: for a vector multiply-add, for each transformed vector of an image and of the filters, and to start
// on a line.
constexpr double kProductCycles = 0.55, kImageCycles = 3, kFilterCycles = 2, kLineCycles = 150;
// Longer filters are mostly those of a Fourier transform, whose taps differ too much in size.
constexpr int64_t kMostTaps = 64;
static_assert(kMostTaps / kLineTile * (kCacheLineBytes / sizeof(float)) <= kDeepest);

constexpr int64_t size_of(Interval interval) { return interval.end - interval.begin; }

/// Memory that is prefetched a little at a time, during a series of products.
class Stream {
 public:
  Stream() = default;
  Stream(const void* begin, const void* end)
      : next_(reinterpret_cast<intptr_t>(begin)), end_(reinterpret_cast<intptr_t>(end)) {}

  /// Gives an even share of what is left to one product, as far as its register tiles can take it.
  void share_with(const BlockProduct& product, int64_t products_left, Lookahead& lookahead) {
    const int64_t bytes = product.depth / Lookahead::kDepthPerPrefetch * lookahead.step_bytes;
    if (bytes == 0) return;
    const int64_t most = 2 * ceil_div(product.rows, kStripRows);
    for (int64_t walks = ceil_div(end_ - next_, bytes * products_left); walks > 0 && lookahead.walks < most; --walks)
      lookahead.starts[lookahead.walks++] = std::exchange(next_, next_ + bytes);
  }

 private:
  intptr_t next_ = 0, end_ = 0;
};

}  // namespace

/// What a worker has while it is on one block.
struct LineWinograd::Task {
  const float *source, *weights;
  float* result;
  const Epilogue& epilogue;
  int worker;
  Block block;
  float *inputs, *products, *filters, *spare;
  bool is_direct[kMostTiles];  ///< For each tile, line by line.
  Stream pixels[3];            ///< The block's residual and results, and the next block's source.
  int64_t products_left;
};

LineWinograd::Lines::Lines(const ConvolutionShape& shape, ConvolutionPass pass)
    : images(shape.batch * shape.window[0].input * shape.window[1].input),
      source_length(shape.window[2].input),
      result_length(shape.window[2].output),
      source_channels(shape.in_channels),
      result_channels(shape.out_channels),
      first(-shape.window[2].pad_before),
      taps(shape.window[2].kernel),
      dilation(shape.window[2].dilation),
      flips(pass == ConvolutionPass::InputGradient),
      piece_taps(taps <= 5 ? taps : kLineTile),
      pieces(ceil_div(taps, piece_taps)),
      points(kLineTile + piece_taps - 1) {
  if (flips) {
    std::swap(source_length, result_length), std::swap(source_channels, result_channels);
    first = -first - (taps - 1) * dilation;
  }
  phases = std::min(dilation, result_length), tiles = ceil_div(result_length, kLineTile * dilation);
}

double LineWinograd::Lines::cycles(int64_t lanes) const {
  const int64_t lines = images * phases, count = lines * tiles, vectors = ceil_div(result_channels, lanes);
  const int64_t filters = ((points - 1) * pieces + pieces_at(points - 1)) * source_channels * vectors;
  const int64_t transformed = lines * (tiles + pieces - 1) * ceil_div(source_channels, lanes) + count * vectors;
  return static_cast<double>(filters) * (kProductCycles * count + kFilterCycles * ceil_div(count, kMostTiles)) +
         kImageCycles * points * transformed + kLineCycles * lines;
}

LinePlace LineWinograd::Lines::source_place(int64_t image, int64_t phase, Interval run) const {
  const int64_t position = first + phase + run.begin * kLineTile * dilation;
  return {(image * source_length + position) * source_channels, dilation * source_channels,
          steps_inside(position, dilation, span(size_of(run)), source_length)};
}

LinePlace LineWinograd::Lines::result_place(int64_t image, int64_t phase, Interval run) const {
  const int64_t position = phase + run.begin * kLineTile * dilation;
  return {(image * result_length + position) * result_channels, dilation * result_channels,
          steps_inside(position, dilation, size_of(run) * kLineTile, result_length)};
}

bool LineWinograd::suits(const ConvolutionShape& shape) {
  const auto& [depth, height, width] = shape.window;
  const int64_t lanes = microkernels(active_isa()).lanes;
  const bool is_along_a_line = keeps_pixels(depth) && keeps_pixels(height) && width.stride == 1 && width.kernel >= 3;
  const bool fills_vectors = std::min(shape.in_channels, shape.out_channels) >= lanes;
  const bool is_empty = shape.batch * input_pixels(shape.window) == 0 || width.output == 0;
  if (!is_along_a_line || width.kernel > kMostTaps || shape.groups != 1 || shape.layout != ImageLayout() ||
      !fills_vectors || is_empty)
    return false;
  const auto products = static_cast<double>(shape.batch * output_pixels(shape.window) * width.kernel);
  const double plain = kProductCycles * products * shape.in_channels * ceil_div(shape.out_channels, lanes);
  // The plain algorithm rounds less, so it takes any close contest.
  return Lines(shape, ConvolutionPass::Forward).cycles(lanes) < 0.8 * plain;
}

LineWinograd::LineWinograd(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed,
                           DType weight_type, int threads)
    : lines_(shape, pass),
      plain_(shape, pass, true, weight_type, threads),
      kernels_(&microkernels(active_isa())),
      half_kernels_(weight_type == DType::F32 ? nullptr : &half_microkernels(active_isa(), weight_type)),
      transforms_(&line_transforms(active_isa(), lines_.piece_taps)),
      weights_are_packed_(weights_are_packed),
      threads_(useful_threads(threads, lines_.cycles(kernels_->lanes))),
      panels_(ceil_div(lines_.result_channels, kernels_->panel_columns)),
      block_panels_(std::min(panels_, kWidestBlock / kernels_->panel_columns)) {
  choose_blocks();
  lay_out_scratch();
}

void LineWinograd::choose_blocks() {
  const int64_t share = ceil_div(lines_.images * lines_.phases * lines_.tiles, ceil_div(threads_, panels_));
  const int64_t wanted = std::clamp(share, kShortestRun, kMostTiles);
  phase_blocks_ = ceil_div(lines_.phases, wanted / std::min(lines_.tiles, kShortestRun));
  run_blocks_ = ceil_div(lines_.tiles, wanted / ceil_div(lines_.phases, phase_blocks_));
  image_blocks_ = ceil_div(lines_.images, std::max<int64_t>(1, wanted / (lines_.phases * lines_.tiles)));

  const int64_t blocks = image_blocks_ * phase_blocks_ * run_blocks_;
  const bool has_few_blocks = blocks < kBlocksPerThread * threads_;
  column_parts_ = has_few_blocks ? std::min(panels_, threads_ / std::gcd<int64_t>(threads_, blocks)) : 1;
  const int64_t pixel_floats = kMostTiles * kLineTile * (lines_.source_channels + 2 * lines_.result_channels);
  prefetches_pixels_ = phase_blocks_ == 1 && column_parts_ == 1 && pixel_floats <= l2_floats() * 3 / 4;
  const int64_t vectors = ceil_div(lines_.source_channels, kernels_->lanes);
  // The transformed filters take a quarter of L2.
  const int64_t depth = std::clamp(l2_floats() / 4 / (lines_.points * kernels_->panel_columns), kShallowest, kDeepest);
  depth_blocks_ = ceil_div(vectors, std::max<int64_t>(1, depth / (lines_.pieces * kernels_->lanes)));
}

void LineWinograd::lay_out_scratch() {
  const int64_t width = kernels_->panel_columns, length = ceil_div(lines_.tiles, run_blocks_);
  const int64_t lines = ceil_div(lines_.images, image_blocks_) * ceil_div(lines_.phases, phase_blocks_);
  const int64_t channels = round_up(ceil_div(lines_.source_channels, depth_blocks_), kernels_->lanes);
  input_rows_ = lines * (length + lines_.pieces - 1);
  input_floats_ = odd_lines(input_rows_ * lines_.source_channels);
  product_floats_ = odd_lines(lines * length * block_panels_ * width);
  filter_floats_ = odd_lines(lines_.pieces * channels * width);
  const int64_t spare = std::max({lines_.span(length), half_kernels_ ? channels * lines_.taps * width : 0,
                                  lines_.span(1) * lines_.source_channels});
  worker_floats_ = lines_.points * (input_floats_ + product_floats_ + filter_floats_) + whole_lines(spare);
}

LineWinograd::Block LineWinograd::block_at(int64_t index) const {
  return {part_of({0, lines_.images}, image_blocks_, index / phase_blocks_ / run_blocks_),
          part_of({0, lines_.phases}, phase_blocks_, index % phase_blocks_),
          part_of({0, lines_.tiles}, run_blocks_, index / phase_blocks_ % run_blocks_)};
}

Interval LineWinograd::channels_of(int64_t depth_block) const {
  const int64_t lanes = kernels_->lanes;
  const Interval vectors = part_of({0, ceil_div(lines_.source_channels, lanes)}, depth_blocks_, depth_block);
  return {vectors.begin * lanes, std::min(vectors.end * lanes, lines_.source_channels)};
}

/// A depth block's rows have no gaps, so the depth of a product runs on from a tile into the next ones.
PointRows LineWinograd::inputs_of(const Task& task, Interval channels) const {
  return {task.inputs + channels.begin * input_rows_, input_floats_, size_of(channels)};
}

/// Packed weights are [panels, source channels, taps, width].
const void* LineWinograd::taps_of(const Task& task, int64_t panel, int64_t channel) const {
  const int64_t elements = (panel * lines_.source_channels + channel) * lines_.taps * kernels_->panel_columns;
  return task.weights + (half_kernels_ ? elements / 2 : elements);
}

void LineWinograd::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                       float* scratch) const {
  if (!weights_are_packed_) {
    pack_weights(weights, scratch + threads_ * worker_floats_);
    weights = scratch + threads_ * worker_floats_;
  }
  parallel_for(threads_, image_blocks_ * phase_blocks_ * run_blocks_ * column_parts_, [&](int64_t index, int worker) {
    Task task{source, weights, result, epilogue, worker, block_at(index / column_parts_)};
    task.inputs = scratch + worker * worker_floats_;
    task.products = task.inputs + lines_.points * input_floats_;
    task.filters = task.products + lines_.points * product_floats_;
    task.spare = task.filters + lines_.points * filter_floats_;
    run_task(task, part_of({0, panels_}, column_parts_, index % column_parts_));
  });
}

void LineWinograd::run_task(Task& task, Interval panels) const {
  transform_inputs(task);
  task.products_left = size_of(panels) * depth_blocks_ * lines_.points;
  if (prefetches_pixels_) find_next_pixels(task);
  const int64_t width = kernels_->panel_columns, groups = ceil_div(size_of(panels), block_panels_);
  for (int64_t group = 0; group < groups; ++group) {
    const auto [begin, end] = part_of(panels, groups, group);
    bool has_wild_filters = false;
    for (int64_t panel = begin; panel < end; ++panel)
      has_wild_filters |= !multiply(task, panel, task.products + (panel - begin) * width);
    const Interval columns{begin * width, std::min(end * width, lines_.result_channels)};
    finish(task, columns, has_wild_filters);
    if (task.epilogue.on_block) report(task, columns);
  }
}

void LineWinograd::transform_inputs(Task& task) const {
  const Block& block = task.block;
  const int64_t length = block.length(), rows = length + lines_.pieces - 1, span = lines_.span(1);
  for (int64_t line = 0; line < block.lines(); ++line) {
    const LinePlace place = lines_.source_place(block.image_of(line), block.phase_of(line), block.run);
    for (int64_t depth_block = 0; depth_block < depth_blocks_; ++depth_block) {
      const Interval channels = channels_of(depth_block);
      PointRows points = inputs_of(task, channels);
      points.data += line * rows * points.pitch;
      transforms_->input(task.source + channels.begin, place, rows, points);
    }
    transforms_->measure(task.source, place, lines_.span(length), lines_.source_channels, task.spare);
    const int64_t results = lines_.result_place(0, block.phase_of(line), block.run).inside.end;
    for (int64_t tile = 0, first = 0; tile < length; ++tile, first += kLineTile) {
      task.is_direct[line * length + tile] = has_outlier({task.spare + first, static_cast<size_t>(span)}, lines_.taps,
                                                         std::min(kLineTile, results - first));
    }
  }
}

/// Says whether the taps are free of outliers.
bool LineWinograd::transform_filters(const Task& task, int64_t panel, Interval channels) const {
  const int64_t width = kernels_->panel_columns, count = size_of(channels), taps = lines_.taps;
  const void* const stored = taps_of(task, panel, channels.begin);
  if (half_kernels_) half_kernels_->widen(static_cast<const uint16_t*>(stored), count * taps * width, task.spare);
  const float* const filters = half_kernels_ ? task.spare : static_cast<const float*>(stored);
  bool is_tame = true;
  for (int64_t piece = 0, first = 0; piece < lines_.pieces; ++piece, first += lines_.piece_taps) {
    TapSizes sizes{};
    transforms_->filter({.data = filters + (lines_.flips ? taps - 1 - first : first) * width,
                         .channels = count,
                         .channel_stride = taps * width,
                         .taps = taps - first,
                         .tap_stride = lines_.flips ? -width : width,
                         .columns = std::min(width, round_up(lines_.result_channels - panel * width, kernels_->lanes))},
                        {task.filters + piece * count * width, filter_floats_, width}, sizes.data());
    is_tame &= !has_outlier(sizes);
  }
  return is_tame;
}

/// The transforms jump from phase to phase, which the hardware's prefetcher cannot follow.
void LineWinograd::find_next_pixels(Task& task) const {
  const Interval rows = lines_.rows_of(task.block.images, lines_.positions_of(task.block.run));
  const int64_t begin = rows.begin * lines_.result_channels, end = rows.end * lines_.result_channels;
  if (const float* residual = task.epilogue.residual) task.pixels[0] = {residual + begin, residual + end};
  task.pixels[1] = {task.result + begin, task.result + end};
  const auto source_at = [&](int64_t row) {  // near enough
    const int64_t image = row / lines_.result_length, position = row % lines_.result_length - lines_.first;
    const int64_t pixel =
        std::clamp<int64_t>(image * lines_.source_length + position, 0, lines_.images * lines_.source_length);
    return task.source + pixel * lines_.source_channels;
  };
  task.pixels[2] = {source_at(rows.end), source_at(rows.end + size_of(rows))};
}

/// Writes one panel of the products, unless its filters have an outlier.
bool LineWinograd::multiply(Task& task, int64_t panel, float* products) const {
  const int64_t width = kernels_->panel_columns, lines = task.block.lines(), length = task.block.length();
  int64_t input_rows[kMostTiles], product_rows[kMostTiles], depths[kDeepest];
  IndexMap{{lines * length, block_panels_ * width}}.fill(0, lines * length, product_rows);
  std::iota(depths, depths + kDeepest, 0);
  Lookahead lookahead;
  lookahead.step_bytes = kCacheLineBytes;
  BlockProduct product{.rows = lines * length,
                       .columns = std::min(width, round_up(lines_.result_channels - panel * width, kernels_->lanes)),
                       .a_rows = input_rows,
                       .a_depth = depths,
                       .b_depth_stride = width,
                       .c_rows = product_rows,
                       .a_is_contiguous = true,
                       .lookahead = &lookahead};
  for (int64_t depth_block = 0; depth_block < depth_blocks_; ++depth_block) {
    const Interval channels = channels_of(depth_block);
    if (!transform_filters(task, panel, channels)) return false;
    const auto [inputs, point_stride, pitch] = inputs_of(task, channels);
    IndexMap{{lines, (length + lines_.pieces - 1) * pitch}, {length, pitch}}.fill(0, product.rows, input_rows);
    const bool is_last = depth_block + 1 == depth_blocks_;
    const int64_t next_panel = is_last ? (panel + 1) % panels_ : panel;
    const Interval next = channels_of(is_last ? 0 : depth_block + 1);
    Stream next_taps(taps_of(task, next_panel, next.begin), taps_of(task, next_panel, next.end));
    for (int64_t point = 0; point < lines_.points; ++point, --task.products_left) {
      product.depth = lines_.pieces_at(point) * pitch;
      product.a = inputs + point * point_stride;
      product.b = task.filters + point * filter_floats_;
      product.c = products + point * product_floats_;
      product.addend = depth_block > 0 ? product.c : nullptr;
      lookahead.walks = 0;
      next_taps.share_with(product, lines_.points - point, lookahead);
      for (Stream& stream : task.pixels) stream.share_with(product, task.products_left, lookahead);
      kernels_->multiply(product);
    }
  }
  return true;
}

void LineWinograd::finish(const Task& task, Interval columns, bool has_wild_filters) const {
  const Block& block = task.block;
  const int64_t length = block.length(), pitch = block_panels_ * kernels_->panel_columns;
  Epilogue shifted = task.epilogue;
  if (shifted.bias) shifted.bias += columns.begin;
  if (shifted.residual) shifted.residual += columns.begin;
  for (int64_t line = 0; line < block.lines(); ++line) {
    if (!has_wild_filters) {
      transforms_->output({task.products + line * length * pitch, product_floats_, pitch}, size_of(columns), shifted,
                          lines_.result_place(block.image_of(line), block.phase_of(line), block.run),
                          task.result + columns.begin);
    }
    for (int64_t tile = 0; tile < length; ++tile)
      if (has_wild_filters || task.is_direct[line * length + tile]) sum_directly(task, line, tile, columns);
  }
}

/// Multiplies a padded copy of the tile's pixels by the taps, where those lie.
void LineWinograd::sum_directly(const Task& task, int64_t line, int64_t tile, Interval columns) const {
  const Block& block = task.block;
  const Interval alone{block.run.begin + tile, block.run.begin + tile + 1};
  const LinePlace from = lines_.source_place(block.image_of(line), block.phase_of(line), alone);
  const LinePlace to = lines_.result_place(block.image_of(line), block.phase_of(line), alone);
  if (to.inside.end == 0) return;
  const int64_t channels = lines_.source_channels, taps = lines_.taps, width = kernels_->panel_columns;
  std::fill_n(task.spare, lines_.span(1) * channels, 0.f);
  for (int64_t pixel = from.inside.begin; pixel < from.inside.end; ++pixel)
    std::copy_n(task.source + (from.start + pixel * from.stride), channels, task.spare + pixel * channels);

  int64_t pixels[kLineTile], results[kLineTile], depths[kDeepest];
  IndexMap{{kLineTile, channels}}.fill(0, kLineTile, pixels);
  IndexMap{{kLineTile, to.stride}}.fill(0, kLineTile, results);
  const IndexMap patch{{channels, 1}, {taps, lines_.flips ? -channels : channels}};
  const Epilogue& epilogue = task.epilogue;
  BlockProduct product{.rows = to.inside.end,
                       .columns = size_of(columns),
                       .a = task.spare + (lines_.flips ? (taps - 1) * channels : 0),
                       .a_rows = pixels,
                       .a_depth = depths,
                       .b_panel_stride = patch.size() * width,
                       .b_depth_stride = width,
                       .c = task.result + to.start + columns.begin,
                       .c_rows = results,
                       .addend = epilogue.residual ? epilogue.residual + to.start + columns.begin : nullptr,
                       .bias = epilogue.bias ? epilogue.bias + columns.begin : nullptr};
  for (int64_t first = 0, step = kDeepest / taps; first < channels; first += step) {
    product.depth = std::min(step, channels - first) * taps;
    patch.fill(first * taps, product.depth, depths);
    if (first + step >= channels) product.low = epilogue.low, product.high = epilogue.high;
    const void* const filters = taps_of(task, columns.begin / width, first);
    product.b = static_cast<const float*>(filters);
    if (half_kernels_)
      half_kernels_->multiply_few(product, {static_cast<const uint16_t*>(filters), product.b_panel_stride});
    else
      kernels_->multiply(product);
    product.addend = product.c, product.bias = nullptr;
  }
}

/// Hands a block's results to the epilogue's callback. They are all next to each other if it has every phase.
void LineWinograd::report(const Task& task, Interval columns) const {
  const auto& [images, phases, run] = task.block;
  const auto report_positions = [&](Interval positions) {
    const Interval rows = lines_.rows_of(images, positions);
    if (size_of(rows) > 0)
      task.epilogue.on_block({rows.begin, size_of(rows), columns.begin, size_of(columns)}, task.worker);
  };
  const Interval positions = lines_.positions_of(run);
  if (phase_blocks_ == 1) return report_positions(positions);
  for (int64_t position = positions.begin; position < positions.end; position += lines_.dilation)
    report_positions({position + phases.begin, position + phases.end});
}

}  // namespace cotan::cpu

// Cuts a chain of layers into strips and blocks of channels, and takes each through its layers.
#include "backends/cpu/kernels/layer_chain.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {
namespace {

// A strip has at least so many pixels, and a product finishes about so many at a time: enough for several register
// tiles, and few enough that the activation finds them in L1.
constexpr int64_t kStripPixels = 8 * kStripRows, kMostPixels = 2 * kStripPixels;
// Products are not cut along their depth, so a strip of A must fit L1 whole.
constexpr int64_t kDeepestProduct = 1024;
constexpr int64_t kTallestWindow = 15;
// With fewer tasks than this, a thread that runs slower keeps the others waiting.
constexpr int64_t kTasksPerThread = 4;
// Shares of the expansion that are computed twice, where threads meet: a harmless one, and one that eats all the gain.
constexpr double kSmallOverlap = 0.04, kLargeOverlap = 0.12;

int64_t depth_of(const std::optional<ConvolutionShape>& layer) {
  return layer ? layer->in_channels / layer->groups * kernel_taps(layer->window) : 0;
}

/// How a chain may be cut, and what that costs.
class Cuts {
 public:
  Cuts(const ChainShape& shape, int threads)
      : shape_(shape), height_(shape.window.window[1]), width_(shape.window.window[2]) {
    const Microkernels& kernels = microkernels(active_isa());
    grain = std::lcm(group(), std::max(kernels.panel_columns, whole_lines(1)));
    strips = std::max<int64_t>(1, height_.output / ceil_div(kStripPixels, width_.output));
    const int64_t products = depth_of(shape.expansion) * input_pixels(shape.window.window) +
                             (depth_of(shape.window) + projected()) * output_pixels(shape.window.window);
    const auto all_products = static_cast<double>(shape.window.batch * channels() * products);
    workers = useful_threads(threads, all_products / static_cast<double>(kernels.lanes));
  }

  int64_t strip_lines() const { return ceil_div(height_.output, strips); }
  int64_t ring_lines() const { return std::min(height_.input, span_of(height_, strip_lines())); }
  int64_t block_channels(int64_t blocks) const { return ceil_div(grains(), blocks) * grain; }

  /// What a worker reads again for each strip.
  int64_t resident_floats(int64_t blocks) const {
    const int64_t ring = shape_.expansion ? ring_lines() * width_.input : 0;
    const int64_t strip = shape_.projection ? strip_lines() * width_.output : 0;
    return block_channels(blocks) * (ring + strip + depth_of(shape_.expansion) + depth_of(shape_.window) + projected());
  }

  /// Each thread starts on a run of its own, and must first fill its ring if that begins inside an image.
  double overlap(int64_t blocks) const {
    const int64_t images = shape_.window.batch * blocks, shared_lines = span_of(height_, 1) - height_.stride;
    if (!shape_.expansion || strips == 1 || images % workers == 0 || shared_lines <= 0) return 0;
    return static_cast<double>(shared_lines * (workers - 1)) / static_cast<double>(images * height_.input);
  }

  bool has_tasks(int64_t blocks, int64_t each) const {
    return workers == 1 || shape_.window.batch * blocks * strips >= each * workers;
  }

  /// The fewest blocks that are good in every way, since each reads all of x. A quarter of L2 leaves room for that, for
  /// y, and for the next block's weights.
  int64_t best_blocks() const {
    if (shape_.projection) return 1;
    for (int64_t blocks = 1; blocks < grains(); ++blocks) {
      if (resident_floats(blocks) <= l2_floats() / 4 && overlap(blocks) <= kSmallOverlap &&
          has_tasks(blocks, kTasksPerThread))
        return blocks;
    }
    return grains();
  }

  int64_t grain, strips;
  int workers;

 private:
  int64_t channels() const { return shape_.window.out_channels; }
  int64_t group() const { return channels() / shape_.window.groups; }
  int64_t grains() const { return ceil_div(channels(), grain); }
  int64_t projected() const { return shape_.projection ? shape_.projection->out_channels : 0; }

  const ChainShape& shape_;
  const WindowAxis &height_, &width_;
};

}  // namespace

bool LayerChain::suits(const ChainShape& shape, int threads) {
  if (shape.window.window[1].kernel > kTallestWindow) return false;
  if (std::max(depth_of(shape.expansion), depth_of(shape.projection)) > kDeepestProduct) return false;
  const Cuts cuts(shape, threads);
  const int64_t blocks = cuts.best_blocks();
  return cuts.resident_floats(blocks) <= l2_floats() / 2 && cuts.overlap(blocks) <= kLargeOverlap &&
         cuts.has_tasks(blocks, shape.projection ? kTasksPerThread : 1);
}

LayerChain::LayerChain(const ChainShape& shape, int threads)
    : shape_(shape),
      isa_(active_isa()),
      kernels_(&microkernels(isa_)),
      width_(sweeps_of(shape.window.window, ConvolutionPass::Forward)[0][2]),
      slide_line_(sliding_kernel(isa_, shape.window.in_channels / shape.window.groups, width_)) {
  const Cuts cuts(shape, threads);
  threads_ = cuts.workers, grain_ = cuts.grain, blocks_ = cuts.best_blocks(), strips_ = cuts.strips;
  pitch_ = odd_lines(cuts.block_channels(blocks_));
  if (const auto& layer = shape.expansion) {
    ring_lines_ = cuts.ring_lines();
    ring_floats_ = ring_lines_ * width_.source_size * pitch_;
    const std::vector<Sweep> sweeps = sweeps_of(layer->window, ConvolutionPass::Forward);
    const int64_t block = layer->layout.x_is_planar ? 1 : layer->in_channels;
    const PaddedImage& image = image_.emplace(layer->batch, layer->in_channels, block, sweeps, layer->layout);
    const IndexMap patch = image.patch(sweeps[0], layer->in_channels);
    origin_ = image.origin(sweeps[0]);
    expanded_ = {.pixels = image.pixels(sweeps[0]),
                 .depth = std::vector<int64_t>(patch.size()),
                 .is_contiguous = patch.is_uniform() && patch.inner_stride() == 1};
    patch.fill(0, patch.size(), expanded_.depth.data());
  }
  if (shape.projection) {
    const int64_t pixels = cuts.strip_lines() * width_.count;
    strip_floats_ = pixels * pitch_;
    projected_ = {.pixels = {{pixels, pitch_}}, .depth = std::vector<int64_t>(shape.projection->in_channels)};
    std::iota(projected_.depth.begin(), projected_.depth.end(), 0);
  }
}

// Scratch memory has the padded x, if any, then each worker's part, and then the sums of each strip.
struct LayerChain::Worker {
  int index;
  int64_t* next_task;  // which its ring is ready for
  float *ring, *strip;
};

int64_t LayerChain::worker_floats() const { return whole_lines(1) + ring_floats_ + strip_floats_; }

size_t LayerChain::scratch_bytes() const {
  const int64_t sums = shape_.sums_pixels ? shape_.window.batch * strips_ * whole_lines(shape_.window.out_channels) : 0;
  return ((image_ ? image_->floats() : 0) + threads_ * worker_floats() + sums) * sizeof(float);
}

void LayerChain::run(const ChainOperands& given, void* scratch) const {
  ChainOperands operands = given;
  auto* memory = static_cast<float*>(scratch);
  if (image_) {
    operands.x = image_->prepare(given.x, memory, threads_) + origin_;
    memory += image_->floats();
  }
  const auto worker_at = [&](int index) {
    float *const start = memory + index * worker_floats(), *const ring = start + whole_lines(1);
    return Worker{index, reinterpret_cast<int64_t*>(start), ring, ring + ring_floats_};
  };
  for (int index = 0; index < threads_; ++index) *worker_at(index).next_task = 0;
  float* const partial_sums = memory + threads_ * worker_floats();
  parallel_for(threads_, shape_.window.batch * blocks_ * strips_,
               [&](int64_t task, int worker) { run_task(operands, task, worker_at(worker), partial_sums); });
  if (shape_.sums_pixels) add_partial_sums(partial_sums, operands.sums);
}

Interval LayerChain::channels_of(int64_t block) const {
  const int64_t channels = shape_.window.out_channels;
  const Interval grains = part_of({0, ceil_div(channels, grain_)}, blocks_, block);
  return {grains.begin * grain_, std::min(channels, grains.end * grain_)};
}

LayerChain::Task LayerChain::task_at(int64_t index) const {
  const int64_t strip = index % strips_, block = index / strips_ % blocks_;
  return {.image = index / (strips_ * blocks_),
          .block = block,
          .strip = strip,
          .channels = channels_of(block),
          .lines = part_of({0, shape_.window.window[1].output}, strips_, strip)};
}

/// The lines of the window's source that some lines of its result read.
Interval LayerChain::lines_under(Interval lines) const {
  const WindowAxis& height = shape_.window.window[1];
  const int64_t top = lines.begin * height.stride - height.pad_before;
  return {std::clamp<int64_t>(top, 0, height.input),
          std::clamp<int64_t>(top + span_of(height, lines.end - lines.begin), 0, height.input)};
}

void LayerChain::run_task(const ChainOperands& operands, int64_t index, const Worker& worker,
                          float* partial_sums) const {
  const Task task = task_at(index);
  if (shape_.expansion) {
    Interval missing = lines_under(task.lines);
    if (task.strip > 0 && *worker.next_task == index)
      missing.begin = std::max(missing.begin, lines_under({0, task.lines.begin}).end);
    expand(operands, task, missing, worker.ring);
    *worker.next_task = index + 1;
  }
  const int64_t channels = shape_.window.out_channels;
  const int64_t first_pixel = (task.image * shape_.window.window[1].output + task.lines.begin) * width_.count;
  FloatRows results{.data = worker.strip,
                    .rows = (task.lines.end - task.lines.begin) * width_.count,
                    .columns = task.channels.end - task.channels.begin,
                    .pitch = pitch_};
  if (!shape_.projection)
    results.data = operands.y + first_pixel * channels + task.channels.begin, results.pitch = channels;
  slide(operands, task, worker.ring, results);
  if (shape_.projection) project(operands, first_pixel, results, worker.index);
  if (!shape_.sums_pixels) return;
  float* const sums = partial_sums + (task.image * strips_ + task.strip) * whole_lines(channels) + task.channels.begin;
  std::fill_n(sums, results.columns, 0.f);
  add_column_sums(isa_, results, sums);
}

/// Line y of the expanded image lies at y modulo the ring's lines.
void LayerChain::expand(const ChainOperands& operands, const Task& task, Interval lines, float* ring) const {
  const int64_t depth = std::ssize(expanded_.depth), width = width_.source_size;
  const int64_t columns = task.channels.end - task.channels.begin;
  const auto [filters, bias] = operands.expansion;
  const Nonlinearity& nonlinearity = shape_.after_expansion;
  // Each strip fetches its share of the next block's filters.
  Lookahead lookahead;
  if (task.block + 1 < blocks_) {
    const Interval next = channels_of(task.block + 1);
    const Interval share = part_of({next.begin * depth, next.end * depth}, strips_, task.strip);
    lookahead.cover(filters + share.begin, 1, 0, share.end - share.begin, depth);
  }
  for (int64_t line = lines.begin, count = 0; line < lines.end; line += count) {
    const int64_t slot = line % ring_lines_, first_pixel = (task.image * shape_.window.window[1].input + line) * width;
    count = std::min(lines.end - line, ring_lines_ - slot);
    float* const to = ring + slot * width * pitch_;
    const BlockProduct product{.columns = columns,
                               .a = operands.x,
                               .b = filters + task.channels.begin * depth,
                               .c = to,
                               .bias = bias ? bias + task.channels.begin : nullptr,
                               .low = nonlinearity.low,
                               .high = nonlinearity.high,
                               .lookahead = line == lines.begin && lookahead.walks > 0 ? &lookahead : nullptr};
    multiply(product, expanded_, {first_pixel, first_pixel + count * width}, pitch_, [&](Interval done) {
      nonlinearity.activation({to + done.begin * pitch_, done.end - done.begin, columns, pitch_});
    });
  }
}

void LayerChain::slide(const ChainOperands& operands, const Task& task, const float* ring,
                       const FloatRows& results) const {
  const ConvolutionShape& layer = shape_.window;
  const WindowAxis& height = layer.window[1];
  const auto [filters, bias] = operands.window;
  const int64_t group = layer.in_channels / layer.groups, taps = kernel_taps(layer.window);
  SlidingLine line{.channels = results.columns,
                   .group = group,
                   .source_pitch = shape_.expansion ? pitch_ : layer.x_pitch(),
                   .result_pitch = results.pitch,
                   .weights = filters + task.channels.begin * group * taps,
                   .taps = taps,
                   .result = results.data,
                   .bias = bias ? bias + task.channels.begin : nullptr,
                   .low = shape_.after_window.low,
                   .high = shape_.after_window.high,
                   .is_streamed = !shape_.expansion && results.columns == layer.x_pitch()};
  const int64_t line_floats = width_.source_size * line.source_pitch;
  const auto source_line = [&](int64_t y) {
    if (shape_.expansion) return ring + y % ring_lines_ * line_floats;
    return operands.x + (task.image * height.input + y) * line_floats + task.channels.begin;
  };
  for (int64_t y = task.lines.begin; y < task.lines.end; ++y, line.result += width_.count * results.pitch) {
    const int64_t top = y * height.stride - height.pad_before;
    const Interval inside = steps_inside(top, height.dilation, height.kernel, height.input);
    TapRow rows[kTallestWindow];
    for (int64_t tap = inside.begin; tap < inside.end; ++tap)
      rows[tap] = {.source = source_line(top + tap * height.dilation), .first_tap = tap * width_.taps};
    line.rows = {rows + inside.begin, rows + inside.end};
    slide_line_(line, width_);
    shape_.after_window.activation({line.result, width_.count, results.columns, results.pitch});
  }
}

void LayerChain::project(const ChainOperands& operands, int64_t first_pixel, const FloatRows& strip, int worker) const {
  const Epilogue& epilogue = operands.epilogue;
  const int64_t columns = shape_.projection->out_channels, pitch = shape_.projection->y_pitch();
  const BlockProduct product{.columns = columns,
                             .a = strip.data,
                             .b = operands.projection_filters,
                             .c = operands.y + first_pixel * pitch,
                             .addend = epilogue.residual ? epilogue.residual + first_pixel * pitch : nullptr,
                             .bias = epilogue.bias,
                             .low = epilogue.low,
                             .high = epilogue.high};
  multiply(product, projected_, {0, strip.rows}, pitch, [&](Interval done) {
    if (epilogue.on_block) epilogue.on_block({first_pixel + done.begin, done.end - done.begin, 0, columns}, worker);
  });
}

/// Completes a product with some of the patches as A, and runs it a group of rows at a time. C's rows, and those that
/// `finish` is told of, count from the first of these.
void LayerChain::multiply(BlockProduct product, const Patches& patches, Interval pixels, int64_t pitch,
                          FunctionRef<void(Interval done)> finish) const {
  int64_t a_rows[kMostPixels], c_rows[kMostPixels];
  product.depth = std::ssize(patches.depth);
  product.a_rows = a_rows, product.a_depth = patches.depth.data(), product.a_is_contiguous = patches.is_contiguous;
  product.b_depth_stride = kernels_->panel_columns, product.b_panel_stride = product.depth * kernels_->panel_columns;
  product.c_rows = c_rows;
  const int64_t count = pixels.end - pixels.begin;
  for (int64_t first = 0; first < count; first += product.rows, product.lookahead = nullptr) {
    product.rows = count - first <= kMostPixels ? count - first : kStripPixels;
    patches.pixels.fill(pixels.begin + first, product.rows, a_rows);
    for (int64_t row = 0; row < product.rows; ++row) c_rows[row] = (first + row) * pitch;
    kernels_->multiply(product);
    finish({first, first + product.rows});
  }
}

void LayerChain::add_partial_sums(float* partial_sums, float* sums) const {
  const int64_t channels = shape_.window.out_channels, pitch = whole_lines(channels);
  std::fill_n(sums, shape_.window.batch * channels, 0.f);
  for (int64_t image = 0; image < shape_.window.batch; ++image)
    add_column_sums(isa_, {partial_sums + image * strips_ * pitch, strips_, channels, pitch}, sums + image * channels);
}

}  // namespace cotan::cpu

// Lists the pixels that each tap joins, and takes the weights through the caches once, a block at a time.
#include "backends/cpu/kernels/small_images.h"

#include <algorithm>
#include <functional>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/winograd.h"

namespace cotan::cpu {
namespace {

// With more pixels or fewer channels, transposing the images costs more than packing the weights.
constexpr int64_t kMostOutputs = 16, kMostInputs = 4 * kMostOutputs, kFewestChannels = 64;
constexpr int64_t kMostTaps = 49;
// A row of a block of weights. A strip's rows then take under half of L1.
constexpr int64_t kRowFloats = 576;
// The strips of a task, which share each block of the source while it is in cache.
constexpr int64_t kTaskStrips = 8;
// The weight gradient's sums for so many channels wait in L1 to be transposed.
constexpr int64_t kStagedRows = 4 * kStripRows;

/// A tap, and two pixels of an image that it joins.
struct Contact {
  int64_t output, tap, input;
};

std::vector<Contact> contacts_of(const Window& window) {
  std::vector<Contact> contacts{{0, 0, 0}};
  for (const WindowAxis& axis : window) {
    std::vector<Contact> extended;
    for (const Contact& outer : contacts) {
      for (int64_t output = 0; output < axis.output; ++output) {
        const int64_t start = output * axis.stride - axis.pad_before;
        const Interval taps = steps_inside(start, axis.dilation, axis.kernel, axis.input);
        for (int64_t tap = taps.begin; tap < taps.end; ++tap)
          extended.push_back({.output = outer.output * axis.output + output,
                              .tap = outer.tap * axis.kernel + tap,
                              .input = outer.input * axis.input + start + tap * axis.dilation});
      }
    }
    contacts = std::move(extended);
  }
  return contacts;
}

/// `tile` is the member of a contact that names its tile.
LinkTable table_of(const Window& window, int64_t Contact::* tile, int64_t tiles,
                   FunctionRef<Link(const Contact&)> link_of) {
  std::vector<Contact> contacts = contacts_of(window);
  std::ranges::stable_sort(contacts, {}, tile);
  LinkTable table{.counts = std::vector<int64_t>(tiles)};
  for (const Contact& contact : contacts) table.links.push_back(link_of(contact)), ++table.counts[contact.*tile];
  return table;
}

/// Whether it is the quickest way, if it must multiply as many `images` as that.
bool is_quickest(const ConvolutionShape& shape, int64_t images) {
  // The other ways take at least so much longer for each product, since they rearrange the weights.
  constexpr double kPlainCost = 1.15, kWinogradCost = 1.5;
  const int64_t outputs = output_pixels(shape.window), taps = kernel_taps(shape.window);
  if (shape.groups != 1 || shape.layout != ImageLayout() || shape.batch == 0 || taps == 1 || taps > kMostTaps ||
      outputs > kMostOutputs || input_pixels(shape.window) > kMostInputs ||
      std::min(shape.in_channels, shape.out_channels) < kFewestChannels)
    return false;
  double other = kPlainCost * static_cast<double>(shape.batch * outputs * taps);
  if (const int tile = winograd_tile(shape)) {
    const Tiling tiling(tile, shape, ConvolutionPass::Forward);
    other = kWinogradCost * static_cast<double>(tiling.count * tiling.points());
  }
  const int64_t products = images * std::ssize(contacts_of(shape.window));
  return products > 0 && static_cast<double>(products) <= other;
}

int threads_for(const ConvolutionShape& shape, const LinkTable& table, int threads) {
  const auto products = static_cast<double>(shape.batch * shape.in_channels * shape.out_channels);
  return useful_threads(threads, products * static_cast<double>(table.links.size()) / kLinkedColumns);
}

int64_t length(Interval interval) { return interval.end - interval.begin; }

/// Piece `index` of `count` items, which come `size` at a time.
Interval piece(int64_t count, int64_t size, int64_t index) {
  return {index * size, std::min(count, (index + 1) * size)};
}

}  // namespace

bool SmallImages::suits(const ConvolutionShape& shape) {
  return is_quickest(shape, round_up(shape.batch, kLinkedColumns));
}

SmallImages::SmallImages(const ConvolutionShape& shape, ConvolutionPass pass, int threads)
    : is_forward_(pass == ConvolutionPass::Forward),
      source_{.pixels = input_pixels(shape.window), .channels = shape.in_channels},
      result_{.pixels = output_pixels(shape.window), .channels = shape.out_channels},
      batch_(shape.batch),
      taps_(kernel_taps(shape.window)),
      depth_block_(kRowFloats / taps_),
      panels_(ceil_div(batch_, kLinkedColumns)),
      isa_(active_isa()) {
  if (!is_forward_) std::swap(source_, result_);
  table_ = table_of(shape.window, is_forward_ ? &Contact::output : &Contact::input, result_.pixels,
                    [&](const Contact& contact) {
                      const int64_t pixel = is_forward_ ? contact.input : contact.output;
                      return Link{.a = contact.tap, .b = pixel * source_.channels * kLinkedColumns};
                    });
  threads_ = threads_for(shape, table_, threads);
  strips_ = ceil_div(result_.channels, kStripRows);
  parts_ = std::min(strips_, round_up(ceil_div(strips_, kTaskStrips), threads_));
}

/// A worker has a copy of a block of weights, and then its task's sums: [channels, pixels, images].
int64_t SmallImages::worker_floats() const {
  return kStripRows * (kRowFloats + kTaskStrips * result_.pixels * kLinkedColumns);
}

Interval SmallImages::rows_of(Interval strips) const {
  return {strips.begin * kStripRows, std::min(result_.channels, strips.end * kStripRows)};
}

SmallImages::Block SmallImages::block_at(int64_t strip, int64_t first_depth) const {
  return {.rows = rows_of({strip, strip + 1}),
          .depth = {first_depth, std::min(source_.channels, first_depth + depth_block_)}};
}

Fetcher SmallImages::fetcher_of(const float* weights, const Block& block) const {
  const Interval outputs = is_forward_ ? block.rows : block.depth, inputs = is_forward_ ? block.depth : block.rows;
  const int64_t stride = (is_forward_ ? source_ : result_).channels * taps_;
  return {weights + outputs.begin * stride + inputs.begin * taps_, length(outputs), stride, length(inputs) * taps_,
          std::ssize(table_.links)};
}

/// To [panels, pixels, channels, images of the panel].
void SmallImages::transpose_source(const float* source, float* panels) const {
  const int64_t pixels = source_.pixels, channels = source_.channels, floats = channels * kLinkedColumns;
  parallel_ranges(threads_, panels_ * pixels, static_cast<double>(floats), [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) {
      const Interval images = piece(batch_, kLinkedColumns, index / pixels);
      if (length(images) < kLinkedColumns) std::fill_n(panels + index * floats, floats, 0.F);
      microkernels(isa_).transpose(source + (images.begin * pixels + index % pixels) * channels, pixels * channels,
                                   length(images), channels, panels + index * floats, kLinkedColumns);
    }
  });
}

void SmallImages::multiply(int64_t task, const float* panel, const float* weights, float* sums) const {
  const Interval strips = strips_of(task);
  float* const copy = sums - kStripRows * kRowFloats;
  int64_t a_rows[kStripRows];
  IndexMap{{kStripRows, is_forward_ ? source_.channels * taps_ : taps_}}.fill(0, kStripRows, a_rows);
  LinkedTiles tiles{.a = copy,
                    .a_rows = a_rows,
                    .a_step = is_forward_ ? taps_ : kStripRows * taps_,
                    .b_step = kLinkedColumns,
                    .links = table_.links.data(),
                    .link_counts = table_.counts,
                    .c_tile_stride = kLinkedColumns,
                    .c_row_stride = result_.pixels * kLinkedColumns};
  for (int64_t first = 0; first < source_.channels; first += depth_block_) {
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      const auto [rows, depth] = block_at(strip, first);
      if (is_forward_) {
        tiles.a = weights + (rows.begin * source_.channels + first) * taps_;
      } else {
        // The steps of its depth are whole filters apart, and so would crowd a few sets of L1.
        for (int64_t step = 0; step < length(depth); ++step)
          std::copy_n(weights + ((first + step) * result_.channels + rows.begin) * taps_, length(rows) * taps_,
                      copy + step * tiles.a_step);
      }
      tiles.rows = length(rows), tiles.depth = length(depth), tiles.adds = first > 0;
      tiles.b = panel + first * kLinkedColumns;
      tiles.c = sums + (strip - strips.begin) * kStripRows * tiles.c_row_stride;
      Block next = block_at(strips_of(task + 1).begin, 0);
      if (strip + 1 < strips.end)
        next = block_at(strip + 1, first);
      else if (depth.end < source_.channels)
        next = block_at(strips.begin, depth.end);
      Fetcher fetcher = fetcher_of(weights, next);
      linked_kernel(isa_)(tiles, fetcher);
    }
  }
}

/// Applies all of the epilogue but its callback.
void SmallImages::finish(int64_t task, const float* sums, float* result, const Epilogue& epilogue) const {
  const Interval channels = rows_of(strips_of(task)), images = piece(batch_, kLinkedColumns, task / parts_);
  const int64_t pixels = result_.pixels, pitch = result_.channels;
  for (int64_t pixel = 0; pixel < pixels; ++pixel)
    microkernels(isa_).transpose(sums + pixel * kLinkedColumns, pixels * kLinkedColumns, length(channels),
                                 length(images), result + (images.begin * pixels + pixel) * pitch + channels.begin,
                                 pixels * pitch);
  const float low = epilogue.low, high = epilogue.high;
  const bool clamps = low != Epilogue().low || high != Epilogue().high;
  for (int64_t row = images.begin * pixels; row < images.end * pixels; ++row) {
    const int64_t at = row * pitch + channels.begin;
    float *const first = result + at, *const last = first + length(channels);
    if (epilogue.bias) std::transform(first, last, epilogue.bias + channels.begin, first, std::plus());
    if (epilogue.residual) std::transform(first, last, epilogue.residual + at, first, std::plus());
    if (clamps) std::transform(first, last, first, [=](float sum) { return std::min(std::max(sum, low), high); });
  }
}

void SmallImages::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                      float* scratch) const {
  transpose_source(source, scratch);
  parallel_for(threads_, panels_ * parts_, [&](int64_t task, int worker) {
    float* const sums = scratch + panels_ * panel_floats() + worker * worker_floats() + kStripRows * kRowFloats;
    multiply(task, scratch + task / parts_ * panel_floats(), weights, sums);
    finish(task, sums, result, epilogue);
  });
  visit_all_rows(epilogue, batch_ * result_.pixels, result_.channels, threads_);
}

bool SmallImagesWeightGradient::suits(const ConvolutionShape& shape) {
  // The images are a link's depth, and starting one costs about as much as two of them.
  return is_quickest(shape, shape.batch + 2);
}

SmallImagesWeightGradient::SmallImagesWeightGradient(const ConvolutionShape& shape, int threads)
    : shape_(shape),
      pitch_(odd_lines(input_pixels(shape.window) * shape.batch)),
      table_(table_of(shape.window, &Contact::tap, kernel_taps(shape.window),
                      [&](const Contact& contact) {
                        return Link{.a = contact.input * shape.batch,
                                    .b = contact.output * shape.batch * kLinkedColumns};
                      })),
      threads_(threads_for(shape, table_, threads)),
      isa_(active_isa()) {}

/// A worker has a panel of dy, and then some sums: [channels of x, taps, channels of the panel].
int64_t SmallImagesWeightGradient::worker_floats() const {
  return panel_floats() + kStagedRows * kernel_taps(shape_.window) * kLinkedColumns;
}

/// To [pixels, images, columns].
void SmallImagesWeightGradient::copy_panel(const float* dy, Interval columns, float* panel) const {
  const int64_t pixels = output_pixels(shape_.window);
  if (length(columns) < kLinkedColumns) std::fill_n(panel, panel_floats(), 0.F);
  for (int64_t pixel = 0; pixel < pixels; ++pixel)
    for (int64_t image = 0; image < shape_.batch; ++image, panel += kLinkedColumns)
      std::copy_n(dy + (image * pixels + pixel) * shape_.out_channels + columns.begin, length(columns), panel);
}

/// `x` is transposed.
void SmallImagesWeightGradient::multiply(const float* x, const float* panel, Interval rows, Interval columns,
                                         float* sums, float* dweights) const {
  const int64_t taps = kernel_taps(shape_.window), filter = shape_.in_channels * taps;
  int64_t a_rows[kStripRows];
  IndexMap{{kStripRows, pitch_}}.fill(0, kStripRows, a_rows);
  LinkedTiles tiles{.depth = shape_.batch,
                    .a_rows = a_rows,
                    .a_step = 1,
                    .b = panel,
                    .b_step = kLinkedColumns,
                    .links = table_.links.data(),
                    .link_counts = table_.counts,
                    .c_tile_stride = kLinkedColumns,
                    .c_row_stride = taps * kLinkedColumns};
  for (int64_t first = rows.begin; first < rows.end; first += kStagedRows) {
    const int64_t count = std::min(kStagedRows, rows.end - first);
    float* const to = dweights + columns.begin * filter + first * taps;
    Fetcher fetcher(to, length(columns), filter, count * taps, ceil_div(count, kStripRows) * std::ssize(table_.links));
    for (int64_t row = 0; row < count; row += kStripRows) {
      tiles.rows = std::min(kStripRows, count - row);
      tiles.a = x + (first + row) * pitch_, tiles.c = sums + row * tiles.c_row_stride;
      linked_kernel(isa_)(tiles, fetcher);
    }
    microkernels(isa_).transpose(sums, kLinkedColumns, count * taps, length(columns), to, filter);
  }
}

void SmallImagesWeightGradient::run(const float* x, const float* dy, float* dweights, float* scratch) const {
  const int64_t pixels = input_pixels(shape_.window), channels = shape_.in_channels, batch = shape_.batch;
  // x becomes [channels, pixels, images].
  parallel_for(threads_, ceil_div(channels, kLinkedColumns), [&](int64_t index, int) {
    const Interval rows = piece(channels, kLinkedColumns, index);
    for (int64_t pixel = 0; pixel < pixels; ++pixel)
      microkernels(isa_).transpose(x + pixel * channels + rows.begin, pixels * channels, batch, length(rows),
                                   scratch + rows.begin * pitch_ + pixel * batch, pitch_);
  });
  const int64_t panels = ceil_div(shape_.out_channels, kLinkedColumns), parts = ceil_div(2 * threads_, panels);
  parallel_for(threads_, panels * parts, [&](int64_t task, int worker) {
    float* const panel = scratch + channels * pitch_ + worker * worker_floats();
    const Interval columns = piece(shape_.out_channels, kLinkedColumns, task / parts);
    copy_panel(dy, columns, panel);
    multiply(scratch, panel, part_of({0, channels}, parts, task % parts), columns, panel + panel_floats(), dweights);
  });
}

}  // namespace cotan::cpu

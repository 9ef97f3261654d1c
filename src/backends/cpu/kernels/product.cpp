// Cuts a product into tasks, and runs each as a series of block products.
#include "backends/cpu/kernels/product.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// A strip of A and its offsets take 32 bytes for each step of depth: half of a 32 KiB L1, with B streaming through the
// rest.
constexpr int64_t kDepthBlock = 512;
// An unpacked B is read along this many rows at once, few enough for the hardware prefetcher to follow.
constexpr int64_t kStreamedRows = 16;
// A block of a streamed B, which is whole panels or a piece of one. Its 128 KiB fit L2 twice, and take some 10 µs,
// beside which starting it is nothing.
constexpr int64_t kStreamedElements = 1 << 16;
// Packing a block of B is then about 1% of the work done with it.
constexpr int64_t kRowBlock = 768;
// With fewer tasks than this, a thread that runs slower keeps the others waiting, and shorter blocks are worth their
// cost.
constexpr int64_t kTasksPerCell = 4;
// The rows of C that are finished, and handed to the epilogue's callback, at a time.
constexpr int64_t kRowGroup = 16 * kStripRows;
// Further apart than this, each step of depth along a row of A would land on a cache line of its own. Such an A is
// transposed a group of rows at a time, which is repeated for each block of B: so those blocks are wider and shallower.
constexpr int64_t kWidestDepthStride = 16;
// Cycles for each element, beside the multiply-adds: to fetch one of A, to fetch or pack one of B, to add a partial
// sum.
constexpr double kCyclesPerA = 0.25, kCyclesPerB = 0.5, kCyclesPerPartial = 3;

/// This block of B and the one being prefetched leave half of L2 to A and C.
int64_t block_floats() { return l2_floats() / 4; }

bool is_contiguous(const IndexMap& map) { return map.is_uniform() && map.inner_stride() == 1; }

}  // namespace

struct Product::Operands {
  const float* a;
  const void* b;  // a `PanelSource`, if the shape has a grain
  float* c;
  const Epilogue& epilogue;
  float *scratch, *partials;
};

Product::Product(const ProductShape& shape, int threads)
    : shape_(shape),
      kernels_(&microkernels(active_isa())),
      half_kernels_(shape.b_type == DType::F32 ? nullptr : &half_microkernels(active_isa(), shape.b_type)),
      batches_(shape.a_batch.size()),
      rows_(shape.a_rows.size()),
      depth_(shape.a_depth.size()),
      panels_(ceil_div(shape.columns, kernels_->panel_columns)),
      grain_(shape.b_grain.value_or(Grain{})),
      threads_(threads),
      workers_(1) {
  grain_.columns = std::lcm(grain_.columns, kernels_->panel_columns);
  if (batches_ * rows_ * panels_ == 0) return;
  share_among_threads();
  choose_blocks();
}

/// Picks the grid of rows, columns and depth, one cell for each thread, whose slowest cell finishes first.
void Product::share_among_threads() {
  const auto cycles = [&](int64_t row_parts, int64_t column_parts, int64_t splits) {
    const double rows = std::min(rows_, round_up(ceil_div(rows_, row_parts), kStripRows));
    const double columns =
        std::min(round_up(shape_.columns, kernels_->lanes), ceil_div(panels_, column_parts) * kernels_->panel_columns);
    const double depth = ceil_div(depth_ + 1, splits);
    return depth * (rows * columns / (2.0 * kernels_->lanes) + kCyclesPerA * rows + kCyclesPerB * columns) +
           rows * columns * (splits > 1 ? kCyclesPerPartial : kCyclesPerA);
  };
  workers_ = useful_threads(threads_, batches_ * cycles(1, 1, 1));
  const int64_t cells = batches_ >= 4 * workers_ ? 1 : workers_ / std::gcd<int64_t>(workers_, batches_);
  double best = INFINITY;
  for (int64_t splits = 1; splits <= cells; ++splits) {
    for (int64_t column_parts = 1; column_parts <= std::min(panels_, cells / splits); ++column_parts) {
      const int64_t row_parts = std::min(ceil_div(rows_, kStripRows), cells / splits / column_parts);
      const double cost = cycles(row_parts, column_parts, splits);
      if (cost >= best) continue;
      best = cost;
      splits_ = splits, column_cut_.parts = column_parts, row_cut_.parts = row_parts;
    }
  }
}

void Product::choose_blocks() {
  const int64_t width = kernels_->panel_columns;
  const int64_t rows = ceil_div(rows_, row_cut_.parts);
  const int64_t depth = round_up(std::max<int64_t>(1, ceil_div(depth_, splits_)), grain_.depth);
  const bool has_whole_rows = !shape_.b_grain && shape_.b_column_stride == 1 && shape_.b_depth.is_uniform() &&
                              shape_.columns % kernels_->lanes == 0;
  const bool is_one_panel = shape_.b_depth.inner_stride() == width, is_hardly_reused = rows <= 2 * kStripRows;
  b_in_place_ = !shape_.b_is_packed && !half_kernels_ && has_whole_rows && (is_one_panel || is_hardly_reused);
  copies_a_ =
      is_contiguous(shape_.a_rows) && shape_.a_depth.is_uniform() && shape_.a_depth.inner_stride() > kWidestDepthStride;
  streams_b_ = half_kernels_ && shape_.b_is_packed && rows_ <= kFewRows && is_contiguous(shape_.a_depth);
  row_group_ = copies_a_ ? kRowGroup / 2 : kRowGroup;

  const int64_t deepest = std::max<int64_t>(1, deepest_block() / grain_.depth) * grain_.depth;
  const int64_t step = shape_.b_grain ? grain_.depth : Lookahead::kDepthPerPrefetch;
  depth_block_ = std::min(depth, round_up(ceil_div(depth, ceil_div(depth, deepest)), step));
  const int64_t grains = ceil_div(shape_.columns, grain_.columns);
  const int64_t block_grains = std::max<int64_t>(1, widest_block(rows) / grain_.columns);
  column_cut_.blocks = ceil_div(ceil_div(grains, column_cut_.parts), block_grains);
  column_block_ = ceil_div(grains, column_cut_.parts * column_cut_.blocks) * grain_.columns;
  const bool has_few_tasks = workers_ > 1 && column_cut_.blocks < kTasksPerCell;
  row_cut_.blocks = ceil_div(rows, has_few_tasks ? kRowBlock / 3 : kRowBlock);
  lay_out_scratch(rows, depth);
}

int64_t Product::deepest_block() const {
  if (streams_b_) return kStreamedElements / kernels_->panel_columns;  // so a task reads one unbroken run of memory
  if (b_in_place_ && shape_.b_depth.inner_stride() != kernels_->panel_columns) return kStreamedRows;
  return copies_a_ ? kDepthBlock / 2 : kDepthBlock;
}

int64_t Product::widest_block(int64_t rows) const {
  int64_t elements = block_floats();
  if (copies_a_) elements *= 2;
  if (streams_b_) elements = kStreamedElements;
  // However shallow B is, a group of rows of C should stay in L2 too.
  return elements / std::max(depth_block_, std::min(rows, kRowGroup));
}

void Product::lay_out_scratch(int64_t rows, int64_t depth) {
  const int64_t block = whole_lines(depth_block_ * column_block_);
  const bool packs_blocks = !shape_.b_is_packed && !b_in_place_;
  const bool has_f32_block = half_kernels_ ? rows_ > kFewRows : packs_blocks;
  halves_offset_ = has_f32_block ? block : 0;
  copy_offset_ = halves_offset_ + (half_kernels_ && packs_blocks ? whole_lines(block / 2) : 0);
  staged_offset_ = copy_offset_ + (copies_a_ ? row_group_ * odd_lines(depth_block_) : 0);
  worker_floats_ = staged_offset_;
  if (!shape_.c_is_transposed) return;
  const int64_t staged_rows = std::min(rows, depth > depth_block_ ? kRowBlock : kRowGroup) + kStripRows;
  worker_floats_ += whole_lines(staged_rows * (column_block_ + kernels_->panel_columns));
}

int64_t Product::task_count() const {
  if (batches_ * rows_ * panels_ == 0) return 0;
  return batches_ * splits_ * row_cut_.parts * column_cut_.parts * row_cut_.blocks * column_cut_.blocks;
}

int64_t Product::partial_floats() const {
  return splits_ > 1 ? whole_lines(batches_ * splits_ * rows_ * shape_.columns) : 0;
}

/// The tasks of one cell are consecutive, since the pool starts each thread on a run of its own.
Product::Task Product::task_at(int64_t index) const {
  const auto take = [&](int64_t count) {
    if (count == 1) return int64_t{0};
    const int64_t digit = index % count;
    index /= count;
    return digit;
  };
  const auto range = [](int64_t size, int64_t unit, Cut cut, int64_t part, int64_t block) {
    const int64_t units = ceil_div(size, unit), pieces = cut.parts * cut.blocks, piece = part * cut.blocks + block;
    const int64_t first = part_start(units, pieces, piece) * unit;
    return Range{first, std::min(size, part_start(units, pieces, piece + 1) * unit) - first};
  };
  const int64_t column_block = take(column_cut_.blocks), row_block = take(row_cut_.blocks);
  const int64_t column_part = take(column_cut_.parts), row_part = take(row_cut_.parts), split = take(splits_);
  return {index, split, range(rows_, kStripRows, row_cut_, row_part, row_block),
          range(shape_.columns, grain_.columns, column_cut_, column_part, column_block),
          range(depth_, grain_.depth, {splits_, 1}, split, 0)};
}

int64_t Product::packed_floats() const {
  const int64_t elements = (shape_.is_grouped ? batches_ : 1) * panels_ * depth_ * kernels_->panel_columns;
  return whole_lines(half_kernels_ ? elements / 2 : elements);
}

const void* Product::b_at(const void* b, int64_t offset) const {
  return static_cast<const char*>(b) + offset * static_cast<int64_t>(size_of(shape_.b_type));
}

void Product::pack_block(const void* b, const int64_t* offsets, int64_t depth, int64_t columns, void* panels,
                         int64_t panel_stride) const {
  const int64_t stride = shape_.b_column_stride;
  if (half_kernels_)
    half_kernels_->pack({static_cast<const uint16_t*>(b), offsets, depth, columns, stride},
                        static_cast<uint16_t*>(panels), panel_stride);
  else
    kernels_->pack({static_cast<const float*>(b), offsets, depth, columns, stride}, static_cast<float*>(panels),
                   panel_stride);
}

void Product::pack(const void* b, void* packed) const {
  const int64_t width = kernels_->panel_columns, panel_stride = depth_ * width;
  const int64_t groups = shape_.is_grouped ? batches_ : 1, blocks = ceil_div(depth_, kDepthBlock);
  constexpr int64_t kPanelsAtOnce = 8;  // enough to read a row-major source in runs of several cache lines
  const int64_t runs = ceil_div(panels_, kPanelsAtOnce);
  const int threads = useful_threads(threads_, static_cast<double>(packed_floats()));
  parallel_for(threads, groups * runs * blocks, [&](int64_t task, int) {
    const int64_t group = task / (runs * blocks), panel = task / blocks % runs * kPanelsAtOnce;
    const int64_t first = task % blocks * kDepthBlock, depth = std::min(kDepthBlock, depth_ - first);
    int64_t offsets[kDepthBlock];
    shape_.b_depth.fill(first, depth, offsets);
    const int64_t from = shape_.b_batch[group] + panel * width * shape_.b_column_stride;
    const int64_t to = (group * panels_ + panel) * panel_stride + first * width;
    const int64_t columns = std::min(kPanelsAtOnce * width, shape_.columns - panel * width);
    pack_block(b_at(b, from), offsets, depth, columns, static_cast<char*>(packed) + to * size_of(shape_.b_type),
               panel_stride);
  });
}

void Product::unpack(const void* packed, void* b) const {
  const int64_t width = kernels_->panel_columns, stride = shape_.b_column_stride;
  const auto copy_panels = [&]<class Element>(const Element* from, Element* to) {
    for (int64_t group = 0; group < (shape_.is_grouped ? batches_ : 1); ++group) {
      for (int64_t column = 0; column < shape_.columns; column += width) {
        Element* const corner = to + shape_.b_batch[group] + column * stride;
        for (int64_t k = 0; k < depth_; ++k, from += width) {
          Element* const row = corner + shape_.b_depth[k];
          for (int64_t j = 0; j < std::min(width, shape_.columns - column); ++j) row[j * stride] = from[j];
        }
      }
    }
  };
  if (half_kernels_)
    copy_panels(static_cast<const uint16_t*>(packed), static_cast<uint16_t*>(b));
  else
    copy_panels(static_cast<const float*>(packed), static_cast<float*>(b));
}

const void* Product::packed_block(const void* b, const Task& task, int64_t first_depth) const {
  const int64_t width = kernels_->panel_columns;
  const int64_t first_column = (shape_.is_grouped ? task.batch * panels_ * width : 0) + task.columns.first;
  return b_at(b, first_column * depth_ + first_depth * width);
}

/// Packs or decodes the block into the worker's scratch, unless it can be read where it lies.
Product::BlockOfB Product::fetch_block(const Operands& operands, const Task& task, Range depth, int worker) const {
  const int64_t width = kernels_->panel_columns;
  if (shape_.b_is_packed)
    return {.data = packed_block(operands.b, task, depth.first), .panel_stride = depth_ * width, .depth_stride = width};
  float* const panels = operands.scratch + worker * worker_floats_ + (half_kernels_ ? halves_offset_ : 0);
  const BlockOfB in_scratch{.data = panels, .panel_stride = depth.count * width, .depth_stride = width};
  if (shape_.b_grain) {
    const PanelBlock block{depth.first, depth.count, task.columns.first, task.columns.count};
    if (depth.count > 0) static_cast<const PanelSource*>(operands.b)->decode(block, panels);
    return in_scratch;
  }
  const void* const b = b_at(operands.b, shape_.b_batch[task.batch] + task.columns.first * shape_.b_column_stride);
  if (b_in_place_) {
    const int64_t row_stride = shape_.b_depth.inner_stride();
    return {.data = b_at(b, depth.first * row_stride), .panel_stride = width, .depth_stride = row_stride};
  }
  int64_t offsets[kDepthBlock];
  shape_.b_depth.fill(depth.first, depth.count, offsets);
  pack_block(b, offsets, depth.count, task.columns.count, panels, in_scratch.panel_stride);
  return in_scratch;
}

/// Has a task's block of B prefetched during a product of the given depth.
void Product::look_at_b(const void* b, const Task& task, int64_t first_depth, int64_t depth,
                        Lookahead& lookahead) const {
  const int64_t width = kernels_->panel_columns, stride = shape_.b_column_stride;
  const int64_t rows = std::min(depth_block_, task.depth.first + task.depth.count - first_depth);
  if (b_in_place_ || streams_b_ || shape_.b_grain || rows <= 0) return;
  const auto cover = [&](const void* first, int64_t runs, int64_t run_stride, int64_t run_length) {
    const auto bytes = static_cast<int64_t>(size_of(shape_.b_type));
    lookahead.cover_bytes(first, runs, run_stride * bytes, run_length * bytes, depth);
  };
  if (shape_.b_is_packed)
    return cover(packed_block(b, task, first_depth), ceil_div(task.columns.count, width), depth_ * width, rows * width);
  const int64_t first = shape_.b_depth[first_depth], span = shape_.b_depth[first_depth + rows - 1] - first;
  const int64_t row_stride = shape_.b_depth.outer_stride();
  b = b_at(b, shape_.b_batch[task.batch] + task.columns.first * stride + first);
  if (row_stride > stride && stride > 0)
    cover(b, span / row_stride + 1, row_stride, task.columns.count * stride);
  else
    cover(b, task.columns.count, stride, span + 1);
}

ResultBlock Product::result_block(int64_t batch, Range rows, Range columns) const {
  if (shape_.is_grouped) return {rows.first, rows.count, batch * shape_.columns + columns.first, columns.count};
  return {batch * rows_ + rows.first, rows.count, columns.first, columns.count};
}

void Product::run(const float* a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const {
  const Operands operands{a, b, c, epilogue, scratch, scratch + workers_ * worker_floats_};
  parallel_for(workers_, task_count(), [&](int64_t index, int worker) { run_task(operands, index, worker); });
  if (splits_ > 1) add_partials(operands);
}

void Product::run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, float* scratch) const {
  run(a, static_cast<const void*>(&b), c, epilogue, scratch);
}

/// Goes through a task's depth block by block, making each block of B ready.
void Product::run_task(const Operands& operands, int64_t index, int worker) const {
  const Task task = task_at(index);
  if (task.rows.count <= 0 || task.columns.count <= 0) return;
  const int64_t end = task.depth.first + task.depth.count;
  int64_t offsets[kDepthBlock];
  BlockProduct block{
      .columns = task.columns.count, .a_depth = offsets, .a_is_contiguous = copies_a_ || is_contiguous(shape_.a_depth)};
  int64_t first = task.depth.first;
  do {
    block.depth = std::min(depth_block_, end - first);
    const int64_t next = first + block.depth;
    const BlockOfB b = fetch_block(operands, task, {first, block.depth}, worker);
    if (!block.a_is_contiguous)
      shape_.a_depth.fill(first, block.depth, offsets);
    else if (!streams_b_)
      std::iota(offsets, offsets + block.depth, 0);
    Lookahead lookahead;
    block.lookahead = &lookahead;
    if (next < end) {
      look_at_b(operands.b, task, next, block.depth, lookahead);
    } else if (index + 1 < task_count()) {
      const Task following = task_at(index + 1);
      look_at_b(operands.b, following, following.depth.first, block.depth, lookahead);
    }
    run_rows(operands, task, block, b, first, worker);
    first = next;
  } while (first < end);
}

/// Multiplies all of a task's rows by one block of B.
void Product::run_rows(const Operands& operands, const Task& task, BlockProduct block, BlockOfB b, int64_t first_depth,
                       int worker) const {
  float* const scratch = operands.scratch + worker * worker_floats_;
  const bool first = first_depth == task.depth.first,
             last = first_depth + block.depth == task.depth.first + task.depth.count;
  const Epilogue& epilogue = operands.epilogue;
  const int64_t c_offset = shape_.c_batch[task.batch] + task.columns.first;
  const bool is_partial = splits_ > 1, is_staged = shape_.c_is_transposed && !is_partial;
  // The odd pitch spreads the columns of a staged block over the cache's sets.
  const int64_t pitch = is_partial ? shape_.columns : column_block_ | kernels_->panel_columns;
  if (is_partial) {
    block.c = operands.partials + ((task.batch * splits_ + task.split) * rows_ + task.rows.first) * pitch +
              task.columns.first;
  } else if (is_staged) {
    block.c = scratch + staged_offset_;
  } else {
    block.c = operands.c + c_offset;
    if (first && epilogue.residual) block.addend = epilogue.residual + c_offset;
    if (first && epilogue.bias) block.bias = epilogue.bias + result_block(task.batch, {}, task.columns).first_column;
    if (last) block.low = epilogue.low, block.high = epilogue.high;
  }
  if (!first) block.addend = block.c;

  int64_t a_rows[kRowGroup], c_rows[kRowGroup];
  block.a_rows = a_rows, block.c_rows = c_rows;
  const int64_t strips = ceil_div(task.rows.count, kStripRows), groups = ceil_div(task.rows.count, row_group_);
  const int64_t depth_stride = shape_.a_depth.inner_stride();
  const float* a = operands.a + shape_.a_batch[task.batch] + (block.a_is_contiguous ? first_depth * depth_stride : 0);
  float* a_copy = scratch + copy_offset_;
  block.a = copies_a_ ? a_copy : a;
  const Lookahead* next_b = block.lookahead;
  Lookahead next_a;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t begin = part_start(strips, groups, group) * kStripRows;
    block.rows = std::min(task.rows.count, part_start(strips, groups, group + 1) * kStripRows) - begin;
    const Range rows{task.rows.first + begin, block.rows};
    block.lookahead = group + 1 == groups ? next_b : &next_a;
    if (copies_a_) {
      kernels_->transpose(a + rows.first, depth_stride, block.depth, rows.count, a_copy, odd_lines(depth_block_));
      IndexMap{{rows.count, odd_lines(depth_block_)}}.fill(0, rows.count, a_rows);
      next_a.cover(a + rows.first + rows.count, block.depth, depth_stride, row_group_ + 15, block.depth);
    } else {
      shape_.a_rows.fill(rows.first, rows.count, a_rows);
    }
    if (is_partial || is_staged) {
      const int64_t top = is_staged && first && last ? 0 : begin;
      for (int64_t row = 0; row < rows.count; ++row) c_rows[row] = (top + row) * pitch;
    } else {
      shape_.c_rows.fill(rows.first, rows.count, c_rows);
    }
    if (group == 0)
      multiply_first_group(block, b, task.rows.count, scratch);
    else
      kernels_->multiply(block);
    if (last && is_staged) {
      float* to = operands.c + shape_.c_batch[task.batch] + task.columns.first * rows_ + rows.first;
      kernels_->transpose(block.c + c_rows[0], pitch, rows.count, block.columns, to, rows_);
    } else if (last && !is_partial && epilogue.on_block) {
      epilogue.on_block(result_block(task.batch, rows, task.columns), worker);
    }
  }
}

/// Points `block` at B in f32, for this group and the later ones. If B is 16-bit, the first strip writes that to
/// `wide`.
void Product::multiply_first_group(BlockProduct& block, BlockOfB b, int64_t task_rows, float* wide) const {
  block.b_depth_stride = b.depth_stride;
  if (!half_kernels_) {
    block.b = static_cast<const float*>(b.data), block.b_panel_stride = b.panel_stride;
    return kernels_->multiply(block);
  }
  const HalfPanels halves{static_cast<const uint16_t*>(b.data), b.panel_stride};
  if (task_rows <= kFewRows) return half_kernels_->multiply_few(block, halves);
  half_kernels_->multiply_and_widen(block, halves, wide);
  block.b = wide, block.b_panel_stride = block.depth * kernels_->panel_columns;
  BlockProduct rest = block;
  rest.rows -= kStripRows, rest.a_rows += kStripRows, rest.c_rows += kStripRows;
  kernels_->multiply(rest);
}

/// The depth is split only when C is small beside it, so this loop need not be quick.
void Product::add_partials(const Operands& operands) const {
  const Epilogue& epilogue = operands.epilogue;
  const int64_t columns = shape_.columns, groups = ceil_div(rows_, kStripRows);
  const int64_t column_stride = shape_.c_is_transposed ? rows_ : 1;
  const double cycles = kCyclesPerPartial * static_cast<double>(splits_ * kStripRows * columns);
  parallel_ranges(workers_, batches_ * groups, cycles, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / groups, first = index % groups * kStripRows;
      const Range rows{first, std::min(kStripRows, rows_ - first)};
      const ResultBlock block = result_block(batch, rows, {0, columns});
      for (int64_t row = first; row < first + rows.count; ++row) {
        const float* partial = operands.partials + (batch * splits_ * rows_ + row) * columns;
        int64_t at = shape_.c_batch[batch] + (shape_.c_is_transposed ? row : shape_.c_rows[row]);
        for (int64_t column = 0; column < columns; ++column, at += column_stride) {
          float sum = epilogue.bias ? epilogue.bias[block.first_column + column] : 0;
          for (int64_t split = 0; split < splits_; ++split) sum += partial[split * rows_ * columns + column];
          if (epilogue.residual) sum += epilogue.residual[at];
          operands.c[at] = std::min(std::max(sum, epilogue.low), epilogue.high);
        }
      }
      if (epilogue.on_block) epilogue.on_block(block, worker);
    }
  });
}

}  // namespace cotan::cpu

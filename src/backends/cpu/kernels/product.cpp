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

}  // namespace

struct Product::Operands {
  const float *a, *b;
  float* c;
  const Epilogue& epilogue;
  float *scratch, *partials;
};

Product::Product(const ProductShape& shape, int threads)
    : shape_(shape),
      kernels_(&microkernels(active_isa())),
      batches_(shape.a_batch.size()),
      rows_(shape.a_rows.size()),
      depth_(shape.a_depth.size()),
      panels_(ceil_div(shape.columns, kernels_->panel_columns)),
      threads_(threads),
      workers_(1) {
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
  const int64_t rows = ceil_div(rows_, row_cut_.parts), depth = std::max<int64_t>(1, ceil_div(depth_, splits_));
  // B needs no packing if it is hardly reused, or is one panel already.
  const bool is_narrow = shape_.b_depth.inner_stride() == width;
  b_in_place_ = !shape_.b_is_packed && shape_.b_column_stride == 1 && shape_.b_depth.is_uniform() &&
                shape_.columns % kernels_->lanes == 0 && (is_narrow || rows <= 2 * kStripRows);
  copies_a_ = shape_.a_rows.is_uniform() && shape_.a_rows.inner_stride() == 1 && shape_.a_depth.is_uniform() &&
              shape_.a_depth.inner_stride() > kWidestDepthStride;
  row_group_ = copies_a_ ? kRowGroup / 2 : kRowGroup;
  const int64_t deepest = b_in_place_ && !is_narrow ? kStreamedRows : copies_a_ ? kDepthBlock / 2 : kDepthBlock;
  depth_block_ = std::min(depth, round_up(ceil_div(depth, ceil_div(depth, deepest)), Lookahead::kDepthPerPrefetch));
  // However shallow B is, a group of rows of C should stay in L2 too.
  const int64_t block_panels = std::max<int64_t>(
      1, (copies_a_ ? 2 : 1) * block_floats() / std::max(depth_block_, std::min(rows, kRowGroup)) / width);
  column_cut_.blocks = ceil_div(ceil_div(panels_, column_cut_.parts), block_panels);
  column_block_ = ceil_div(panels_, column_cut_.parts * column_cut_.blocks) * width;
  row_cut_.blocks = ceil_div(rows, workers_ > 1 && column_cut_.blocks < kTasksPerCell ? kRowBlock / 3 : kRowBlock);

  panel_floats_ = shape_.b_is_packed || b_in_place_ ? 0 : whole_lines(depth_block_ * column_block_);
  const int64_t staged_rows = std::min(rows, depth > depth_block_ ? kRowBlock : kRowGroup) + kStripRows;
  copy_floats_ = copies_a_ ? row_group_ * odd_lines(depth_block_) : 0;
  worker_floats_ =
      panel_floats_ + copy_floats_ + (shape_.c_is_transposed ? whole_lines(staged_rows * (column_block_ + width)) : 0);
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
          range(shape_.columns, kernels_->panel_columns, column_cut_, column_part, column_block),
          range(depth_, 1, {splits_, 1}, split, 0)};
}

int64_t Product::packed_floats() const {
  return whole_lines((shape_.is_grouped ? batches_ : 1) * panels_ * depth_ * kernels_->panel_columns);
}

void Product::pack(const float* b, float* packed) const {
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
    const float* from = b + shape_.b_batch[group] + panel * width * shape_.b_column_stride;
    const int64_t columns = std::min(kPanelsAtOnce * width, shape_.columns - panel * width);
    kernels_->pack({from, offsets, depth, columns, shape_.b_column_stride},
                   packed + (group * panels_ + panel) * panel_stride + first * width, panel_stride);
  });
}

const float* Product::packed_block(const float* b, const Task& task, int64_t first_depth) const {
  const int64_t width = kernels_->panel_columns;
  const int64_t first_column = (shape_.is_grouped ? task.batch * panels_ * width : 0) + task.columns.first;
  return b + first_column * depth_ + first_depth * width;
}

/// Has a task's block of B prefetched during a product of the given depth.
void Product::look_at_b(const float* b, const Task& task, int64_t first_depth, int64_t depth,
                        Lookahead& lookahead) const {
  const int64_t width = kernels_->panel_columns, stride = shape_.b_column_stride;
  const int64_t rows = std::min(depth_block_, task.depth.first + task.depth.count - first_depth);
  if (b_in_place_ || rows <= 0) return;
  if (shape_.b_is_packed)
    return lookahead.cover(packed_block(b, task, first_depth), ceil_div(task.columns.count, width), depth_ * width,
                           rows * width, depth);
  const int64_t first = shape_.b_depth[first_depth], span = shape_.b_depth[first_depth + rows - 1] - first;
  const int64_t row_stride = shape_.b_depth.outer_stride();
  b += shape_.b_batch[task.batch] + task.columns.first * stride + first;
  if (row_stride > stride && stride > 0)
    lookahead.cover(b, span / row_stride + 1, row_stride, task.columns.count * stride, depth);
  else
    lookahead.cover(b, task.columns.count, stride, span + 1, depth);
}

ResultBlock Product::result_block(int64_t batch, Range rows, Range columns) const {
  if (shape_.is_grouped) return {rows.first, rows.count, batch * shape_.columns + columns.first, columns.count};
  return {batch * rows_ + rows.first, rows.count, columns.first, columns.count};
}

void Product::run(const float* a, const float* b, float* c, const Epilogue& epilogue, float* scratch) const {
  const Operands operands{a, b, c, epilogue, scratch, scratch + workers_ * worker_floats_};
  parallel_for(workers_, task_count(), [&](int64_t index, int worker) { run_task(operands, index, worker); });
  if (splits_ > 1) add_partials(operands);
}

/// Goes through a task's depth block by block, making each block of B ready.
void Product::run_task(const Operands& operands, int64_t index, int worker) const {
  const Task task = task_at(index);
  if (task.rows.count <= 0 || task.columns.count <= 0) return;
  const int64_t width = kernels_->panel_columns, end = task.depth.first + task.depth.count;
  const float* b = operands.b + shape_.b_batch[task.batch] + task.columns.first * shape_.b_column_stride;
  int64_t offsets[kDepthBlock];
  BlockProduct block{
      .columns = task.columns.count,
      .a_depth = offsets,
      .a_is_contiguous = copies_a_ || (shape_.a_depth.is_uniform() && shape_.a_depth.inner_stride() == 1)};
  int64_t first = task.depth.first;
  do {
    block.depth = std::min(depth_block_, end - first);
    const int64_t next = first + block.depth;
    block.b_depth_stride = width;
    if (shape_.b_is_packed) {
      block.b = packed_block(operands.b, task, first);
      block.b_panel_stride = depth_ * width;
    } else if (b_in_place_) {
      block.b_depth_stride = shape_.b_depth.inner_stride();
      block.b = b + first * block.b_depth_stride;
      block.b_panel_stride = width;
    } else {
      float* panels = operands.scratch + worker * worker_floats_;
      block.b = panels;
      block.b_panel_stride = block.depth * width;
      shape_.b_depth.fill(first, block.depth, offsets);
      kernels_->pack({b, offsets, block.depth, block.columns, shape_.b_column_stride}, panels, block.b_panel_stride);
    }
    if (block.a_is_contiguous)
      std::iota(offsets, offsets + block.depth, 0);
    else
      shape_.a_depth.fill(first, block.depth, offsets);
    Lookahead lookahead;
    block.lookahead = &lookahead;
    if (next < end) {
      look_at_b(operands.b, task, next, block.depth, lookahead);
    } else if (index + 1 < task_count()) {
      const Task following = task_at(index + 1);
      look_at_b(operands.b, following, following.depth.first, block.depth, lookahead);
    }
    run_rows(operands, task, block, first, worker);
    first = next;
  } while (first < end);
}

/// Multiplies all of a task's rows by one block of B.
void Product::run_rows(const Operands& operands, const Task& task, BlockProduct block, int64_t first_depth,
                       int worker) const {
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
    block.c = operands.scratch + worker * worker_floats_ + panel_floats_ + copy_floats_;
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
  float* a_copy = operands.scratch + worker * worker_floats_ + panel_floats_;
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
    kernels_->multiply(block);
    if (last && is_staged) {
      float* to = operands.c + shape_.c_batch[task.batch] + task.columns.first * rows_ + rows.first;
      kernels_->transpose(block.c + c_rows[0], pitch, rows.count, block.columns, to, rows_);
    } else if (last && !is_partial && epilogue.on_block) {
      epilogue.on_block(result_block(task.batch, rows, task.columns), worker);
    }
  }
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

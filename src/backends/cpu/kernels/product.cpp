// Cuts a product into tasks, and runs each as a series of block products.
#include "backends/cpu/kernels/product.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// A task of `pack` has so many panels, and at least this depth: either way, it reads runs of several cache lines.
constexpr int64_t kPanelsAtOnce = 8, kShallowPacking = 32;
// The partial sums of so many columns are added together, a few cache lines from each split.
constexpr int64_t kPartialColumns = 2 * kWidestPanel;

}  // namespace

struct Product::Operands {
  const void* a;  // a `RowSource`, if the shape says that it is made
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

int64_t Product::task_count() const {
  if (batches_ * rows_ * panels_ == 0) return 0;
  return batches_ * splits_ * row_cut_.parts * column_cut_.parts * row_cut_.blocks * column_cut_.blocks;
}

/// Whether the pool starts a thread on this task, which the task before it then need not prefetch for.
bool Product::starts_a_run(int64_t index) const {
  const int64_t tasks = task_count(), workers = std::min<int64_t>(workers_, tasks);
  return part_start(tasks, workers, ceil_div(index * workers, tasks)) == index;
}

int64_t Product::partial_floats() const {
  return splits_ > 1 ? whole_lines(batches_ * splits_ * rows_ * partial_pitch()) : 0;
}

/// The tasks of one cell are consecutive, since the pool starts each thread on a run of its own.
Product::Task Product::task_at(int64_t index) const {
  const auto take = [&](int64_t count) {
    if (count == 1) return int64_t{0};
    const int64_t digit = index % count;
    index /= count;
    return digit;
  };
  const auto piece = [](Range whole, int64_t unit, int64_t pieces, int64_t which) {
    if (pieces == 1) return whole;
    const int64_t units = ceil_div(whole.count, unit), first = part_start(units, pieces, which) * unit;
    return Range{whole.first + first, std::min(whole.count, part_start(units, pieces, which + 1) * unit) - first};
  };
  const int64_t column_block = take(column_cut_.blocks), row_block = take(row_cut_.blocks);
  const int64_t column_part = take(column_cut_.parts), row_part = take(row_cut_.parts), split = take(splits_);
  // Cells get equal rows and not whole strips, since a strip more is much of a small cell.
  const Range cell_rows = piece({0, rows_}, 1, row_cut_.parts, row_part);
  const Range cell_columns = piece({0, shape_.columns}, grain_.columns, column_cut_.parts, column_part);
  return {.batch = index,
          .split = split,
          .rows = piece(cell_rows, kStripRows, row_cut_.blocks, row_block),
          .columns = piece(cell_columns, grain_.columns, column_cut_.blocks, column_block),
          .depth = piece({0, depth_}, grain_.depth, splits_, split)};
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
  const int64_t groups = shape_.is_grouped ? batches_ : 1;
  const int64_t runs = ceil_div(panels_, kPanelsAtOnce);
  const int threads = useful_threads(threads_, static_cast<double>(packed_floats()));
  const bool has_enough_tasks = threads == 1 || groups * runs * (depth_ / kDeepestBlock) >= 2 * threads;
  const int64_t step = has_enough_tasks ? kDeepestBlock : kShallowPacking, blocks = ceil_div(depth_, step);
  parallel_for(threads, groups * runs * blocks, [&](int64_t task, int) {
    const int64_t group = task / (runs * blocks), panel = task / blocks % runs * kPanelsAtOnce;
    const int64_t first = task % blocks * step, depth = std::min(step, depth_ - first);
    int64_t offsets[kDeepestBlock];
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
  if (reads_panels())
    return {.data = packed_block(operands.b, task, depth.first), .panel_stride = depth_ * width, .depth_stride = width};
  float* const panels = operands.scratch + worker * worker_floats_ + (half_kernels_ ? halves_offset_ : 0);
  const BlockOfB in_scratch{.data = panels, .panel_stride = depth.count * width, .depth_stride = width};
  if (supply_ == Supply::Decoded) {
    const PanelBlock block{depth.first, depth.count, task.columns.first, task.columns.count};
    if (depth.count > 0) static_cast<const PanelSource*>(operands.b)->decode(block, panels);
    return in_scratch;
  }
  const void* const b = b_at(operands.b, shape_.b_batch[task.batch] + task.columns.first * shape_.b_column_stride);
  if (supply_ != Supply::Copied) {
    const int64_t row_stride = shape_.b_depth.inner_stride();
    return {.data = b_at(b, depth.first * row_stride), .panel_stride = width, .depth_stride = row_stride};
  }
  int64_t offsets[kDeepestBlock];
  shape_.b_depth.fill(depth.first, depth.count, offsets);
  pack_block(b, offsets, depth.count, task.columns.count, panels, in_scratch.panel_stride);
  return in_scratch;
}

/// Has a task's block of B prefetched during a product of the given depth.
void Product::look_at_b(const void* b, const Task& task, int64_t first_depth, int64_t depth,
                        Lookahead& lookahead) const {
  const int64_t width = kernels_->panel_columns, stride = shape_.b_column_stride;
  const int64_t rows = std::min(depth_block_, task.depth.first + task.depth.count - first_depth);
  const bool gains = supply_ == Supply::Packed || supply_ == Supply::Shared || supply_ == Supply::Copied;
  if (!gains || rows <= 0) return;
  const auto cover = [&](const void* first, int64_t runs, int64_t run_stride, int64_t run_length) {
    const auto bytes = static_cast<int64_t>(size_of(shape_.b_type));
    lookahead.cover_bytes(first, runs, run_stride * bytes, run_length * bytes, depth);
  };
  if (reads_panels())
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

void Product::run_tasks(const void* a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const {
  float* const partials = scratch + workers_ * worker_floats_;
  if (supply_ == Supply::Shared) {
    pack(b, partials + partial_floats());
    b = partials + partial_floats();
  }
  const Operands operands{a, b, c, epilogue, scratch, partials};
  parallel_for(workers_, task_count(), [&](int64_t index, int worker) { run_task(operands, index, worker); });
  if (splits_ > 1) add_partials(operands);
}

void Product::run(const float* a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const {
  run_tasks(a, b, c, epilogue, scratch);
}

void Product::run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, float* scratch) const {
  run_tasks(a, &b, c, epilogue, scratch);
}

void Product::run(const RowSource& a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const {
  run_tasks(&a, b, c, epilogue, scratch);
}

/// Goes through a task's depth block by block, making each block of B ready.
void Product::run_task(const Operands& operands, int64_t index, int worker) const {
  const Task task = task_at(index);
  if (task.rows.count <= 0 || task.columns.count <= 0) return;
  const int64_t end = task.depth.first + task.depth.count;
  int64_t offsets[kDeepestBlock];
  BlockProduct block{
      .columns = task.columns.count, .a_depth = offsets, .a_is_contiguous = copies_a_ || is_contiguous(shape_.a_depth)};
  int64_t first = task.depth.first;
  do {
    block.depth = std::min(depth_block_, end - first);
    const int64_t next = first + block.depth;
    const BlockOfB b = fetch_block(operands, task, {first, block.depth}, worker);
    if (!block.a_is_contiguous)
      shape_.a_depth.fill(first, block.depth, offsets);
    else if (supply_ != Supply::Streamed)
      std::iota(offsets, offsets + block.depth, 0);
    Lookahead lookahead;
    block.lookahead = &lookahead;
    if (next < end) {
      look_at_b(operands.b, task, next, block.depth, lookahead);
    } else if (index + 1 < task_count() && !starts_a_run(index + 1)) {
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
  const int64_t pitch = is_partial ? partial_pitch() : column_block_ | kernels_->panel_columns;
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
  const int64_t a_offset = shape_.a_batch[task.batch] + (block.a_is_contiguous ? first_depth * depth_stride : 0);
  const float* a = shape_.a_is_made ? nullptr : static_cast<const float*>(operands.a) + a_offset;
  float* a_copy = scratch + copy_offset_;
  const int64_t a_pitch = odd_lines(depth_block_);
  block.a = copies_a_ ? a_copy : a;
  const Lookahead* next_b = block.lookahead;
  Lookahead next_a;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t begin = part_start(strips, groups, group) * kStripRows;
    block.rows = std::min(task.rows.count, part_start(strips, groups, group + 1) * kStripRows) - begin;
    const Range rows{task.rows.first + begin, block.rows};
    block.lookahead = group + 1 == groups ? next_b : &next_a;
    if (shape_.a_is_made) {
      static_cast<const RowSource*>(operands.a)
          ->make({rows.first, rows.count, first_depth, block.depth}, a_copy, a_pitch);
    } else if (copies_a_) {
      kernels_->transpose(a + rows.first, depth_stride, block.depth, rows.count, a_copy, a_pitch);
      next_a.cover(a + rows.first + rows.count, block.depth, depth_stride, row_group_ + 15, block.depth);
    }
    if (copies_a_)
      IndexMap{{rows.count, a_pitch}}.fill(0, rows.count, a_rows);
    else
      shape_.a_rows.fill(rows.first, rows.count, a_rows);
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

void Product::add_partials(const Operands& operands) const {
  const int64_t strips = ceil_div(rows_, kStripRows), runs = ceil_div(shape_.columns, kPartialColumns);
  const int64_t elements = std::min(rows_, kStripRows) * std::min(shape_.columns, kPartialColumns);
  const double cycles = kCyclesPerPartial * static_cast<double>(splits_ * elements);
  parallel_ranges(workers_, batches_ * strips * runs, cycles, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = index / runs % strips * kStripRows, column = index % runs * kPartialColumns;
      add_partials(operands, index / runs / strips, {row, std::min(kStripRows, rows_ - row)},
                   {column, std::min(kPartialColumns, shape_.columns - column)}, worker);
    }
  });
}

/// A row's sum is one more product, of a row of ones with its splits, which so gets the epilogue too.
void Product::add_partials(const Operands& operands, int64_t batch, Range rows, Range columns, int worker) const {
  static constexpr float kOne = 1;
  static constexpr int64_t kZeros[kMostSplits] = {};
  const Epilogue& epilogue = operands.epilogue;
  const ResultBlock block = result_block(batch, rows, columns);
  const int64_t pitch = partial_pitch();
  float* const first_split = operands.partials + (batch * splits_ * rows_ + rows.first) * pitch + columns.first;
  BlockProduct sum{.rows = 1,
                   .columns = columns.count,
                   .depth = splits_,
                   .a = &kOne,
                   .a_rows = kZeros,
                   .a_depth = kZeros,
                   .b_panel_stride = kernels_->panel_columns,
                   .b_depth_stride = rows_ * pitch,
                   .c_rows = kZeros,
                   .bias = epilogue.bias ? epilogue.bias + block.first_column : nullptr,
                   .low = epilogue.low,
                   .high = epilogue.high};
  for (int64_t row = 0; row < rows.count; ++row) {
    sum.b = sum.c = first_split + row * pitch;
    if (!shape_.c_is_transposed) {
      const int64_t at = shape_.c_batch[batch] + shape_.c_rows[rows.first + row] + columns.first;
      sum.c = operands.c + at;
      if (epilogue.residual) sum.addend = epilogue.residual + at;
    }
    kernels_->multiply(sum);
  }
  if (shape_.c_is_transposed) {
    float* const to = operands.c + shape_.c_batch[batch] + columns.first * rows_ + rows.first;
    kernels_->transpose(first_split, pitch, rows.count, columns.count, to, rows_);
  } else if (epilogue.on_block) {
    epilogue.on_block(block, worker);
  }
}

}  // namespace cotan::cpu

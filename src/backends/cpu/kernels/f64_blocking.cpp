// Estimates each way of computing an f64 product or its transpose, and runs the quickest block by block.
//
// Tiles are blocked as in the f32 product (product_blocking.cpp has the drawing): a block of B stays in L2, as panels,
// while strips of A pass through L1. Either operand is copied only if that repays itself.
//
//     method   lanes are   suits
//     Tiles    columns     nearly all: large, shallow and tiny matrices, and a few rows times a row-major matrix
//     Dots     depth       a row-major matrix times a few columns
//     Across   matrices    a batch that lies innermost, as the channels of a depthwise convolution do
#include "backends/cpu/kernels/f64_blocking.h"

#include <cmath>

#include "backends/cpu/kernels/microkernel.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kLineDoubles = kCacheLineBytes / sizeof(double);
// A strip of A then takes 12 KiB, and leaves most of L1 for B to stream through.
constexpr int64_t kDeepestBlock = 256;
// An operand that spans no more than half of a 32 KiB L1 is as good as packed, whatever its strides.
constexpr int64_t kSmallSpan = 2048;
// With no more rows than this, copying B costs more than going over C again for each few rows of it.
constexpr int64_t kFewRows = 2 * kStripRows;
// B is then read along so many rows at once, few enough for the hardware prefetcher, and a page of each.
constexpr int64_t kStreamedRows = 16, kStreamedColumns = 512;
// The rows of A that go to the microkernel together. A copy of them is three cache lines of each column.
constexpr int64_t kRowGroup = 16 * kStripRows, kCopiedRowGroup = 4 * kStripRows;
// Dots read a row of A again for each column, so there should be few, and four rows and a column should fit L1.
constexpr int64_t kMostDotColumns = 4, kDeepestDot = 768;

// Cycles for each element: to move it from or to an outer cache, to copy it in vectors, and to move it by itself.
constexpr double kCyclesToMove = 0.25, kCyclesToCopy = 0.5, kCyclesToScatter = 1.5;
// Cycles for a step of the depth in however small a tile, to start and finish one, and to add up the lanes of a sum.
constexpr double kCyclesPerStep = 3, kCyclesPerTile = 12, kCyclesPerDot = 10;

/// Half of L2. The rest is for the rows of A and C that pass.
int64_t block_doubles() { return std::max(cache_sizes().l2_bytes / 2 / int64_t{sizeof(double)}, 8 * kSmallSpan); }

/// The size of the fewest equal blocks, in multiples of `grain`, that keep within `most`.
int64_t even_block(int64_t size, int64_t most, int64_t grain = 1) {
  return size <= most ? size : round_up(ceil_div(size, ceil_div(size, most)), grain);
}

/// The stride along an axis of one element says nothing, so it becomes the one that suits every kernel.
void settle_strides(MatrixPlaces& places, int64_t rows, int64_t columns) {
  if (rows == 1) places.row = 1;
  if (columns == 1) places.column = 1;
}

double cycles_to_copy(const MatrixPlaces& places) {
  return places.row == 1 || places.column == 1 ? kCyclesToCopy : kCyclesToScatter;
}

}  // namespace

F64Blocking::F64Blocking(const StridedProduct& largest) : F64Blocking(largest, Method::Tiles, false) {
  const auto consider = [&](Method method, bool transposes) {
    const F64Blocking other(largest, method, transposes);
    if (other.cycles_ < cycles_) *this = other;
  };
  consider(Method::Tiles, true);
  if (largest.columns <= kMostDotColumns) consider(Method::Dots, false);
  if (largest.rows <= kMostDotColumns) consider(Method::Dots, true);
  if (largest.a.matrix == 1 && largest.b.matrix == 1 && largest.c.matrix == 1) consider(Method::Across, false);
}

F64Blocking::F64Blocking(const StridedProduct& product, Method method, bool transposes)
    : kernels_(&f64_microkernels(active_isa())), method_(method), transposes_(transposes) {
  const StridedProduct p = oriented(product);
  switch (method) {
    case Method::Tiles: plan_tiles(p); break;
    case Method::Dots: plan_dots(p); break;
    case Method::Across: plan_across(p); break;
  }
  const double rows = p.rows, columns = p.columns, depth = p.depth;
  cycles_ = (cycles_ + kCyclesToMove * (rows * depth + depth * columns + rows * columns)) * p.matrices;
}

int64_t F64Blocking::most_scratch_doubles() {
  return round_up(block_doubles(), kLineDoubles) + kCopiedRowGroup * kDeepestBlock;
}

StridedProduct F64Blocking::oriented(const StridedProduct& product) const {
  StridedProduct p = transposes_ ? product.transposed() : product;
  settle_strides(p.a, p.rows, p.depth);
  settle_strides(p.b, p.depth, p.columns);
  settle_strides(p.c, p.rows, p.columns);
  return p;
}

void F64Blocking::plan_tiles(const StridedProduct& p) {
  const int64_t width = kernels_->panel_columns, b_pitch = std::abs(p.b.row), a_pitch = std::abs(p.a.column);
  const bool b_is_as_packed = p.b.column == 1 && (b_pitch <= width || p.depth * b_pitch <= kSmallSpan);
  const bool streams_b = p.b.column == 1 && !b_is_as_packed && p.rows <= kFewRows;
  const bool copies_b = !b_is_as_packed && !streams_b;
  depth_block_ = even_block(p.depth, streams_b ? kStreamedRows : kDeepestBlock);
  const bool copies_a = a_pitch > kLineDoubles && depth_block_ * a_pitch > kSmallSpan && !streams_b;
  const int64_t widest = streams_b ? kStreamedColumns : block_doubles() / depth_block_ / width * width;
  column_block_ = even_block(p.columns, widest, width);

  // Small matrices go to the microkernel together, as many as fit L1.
  const int64_t panels = depth_block_ * round_up(column_block_, width);
  matrix_block_ = copies_a ? 1 : std::clamp<int64_t>(kSmallSpan / (panels + p.rows * depth_block_), 1, p.matrices);
  panel_doubles_ = copies_b ? round_up(matrix_block_ * panels, kLineDoubles) : 0;
  strip_doubles_ = copies_a ? kCopiedRowGroup * depth_block_ : 0;

  const double rows = p.rows, depth = p.depth, vectors = ceil_div(p.columns, kernels_->lanes);
  const double tiles = static_cast<double>(ceil_div(p.rows, kStripRows)) * ceil_div(p.columns, width);
  const double finishing = kCyclesPerTile * tiles + rows * (p.c.column == 1 ? vectors : kCyclesToScatter * p.columns);
  cycles_ = depth * std::max(rows * vectors / 2, kCyclesPerStep * tiles) +  // a core starts two vectors in a cycle
            finishing * ceil_div(p.depth, depth_block_);
  if (copies_b) cycles_ += cycles_to_copy(p.b) * depth * p.columns;
  if (copies_a) cycles_ += cycles_to_copy(p.a) * depth * rows * ceil_div(p.columns, column_block_);
}

void F64Blocking::plan_dots(const StridedProduct& p) {
  matrix_block_ = p.matrices, column_block_ = p.columns;
  depth_block_ = even_block(p.depth, p.columns == 1 ? p.depth : kDeepestDot, kLineDoubles);
  const double each = static_cast<double>(ceil_div(p.depth, kernels_->lanes)) + kCyclesPerDot;
  cycles_ = p.a.column == 1 && p.b.row == 1 ? each * p.rows * p.columns : INFINITY;
}

void F64Blocking::plan_across(const StridedProduct& p) {
  matrix_block_ = p.matrices, column_block_ = p.columns, depth_block_ = even_block(p.depth, kStreamedRows);
  cycles_ = kCyclesPerStep * p.rows * p.columns * p.depth * ceil_div(p.matrices, kernels_->lanes) / p.matrices;
}

void F64Blocking::run(const StridedProduct& product, F64Operands operands, double* scratch) const {
  const StridedProduct whole = oriented(product);
  if (transposes_) std::swap(operands.a, operands.b);
  const bool adds = operands.adds;
  for (int64_t matrix = 0; matrix < whole.matrices; matrix += matrix_block_) {
    for (int64_t column = 0; column < whole.columns; column += column_block_) {
      for (int64_t k = 0; k < whole.depth; k += depth_block_) {
        StridedProduct block = whole;
        block.keep_matrices(matrix, matrix_block_);
        block.keep_columns(column, column_block_);
        block.keep_depth(k, depth_block_);
        operands.adds = adds || k > 0;
        run_block(block, operands, scratch);
      }
    }
  }
}

void F64Blocking::run_block(StridedProduct& block, F64Operands operands, double* scratch) const {
  if (method_ == Method::Dots) return kernels_->multiply_dots(block, operands);
  if (method_ == Method::Across) return kernels_->multiply_across(block, operands);

  const int64_t width = kernels_->panel_columns;
  TilePitches pitches{.a_strip = kStripRows * block.a.row, .b_panel = width};
  if (panel_doubles_ > 0) {
    kernels_->copy_panels({operands.b, block.b, block.matrices, block.depth, block.columns, scratch});
    operands.b = scratch, pitches.b_panel = block.depth * width;
    block.b = {.matrix = block.depth * round_up(block.columns, width), .row = width, .column = 1};
  }
  const double* const a = operands.a;
  const int64_t group_rows = strip_doubles_ > 0 ? kCopiedRowGroup : kRowGroup;
  if (block.rows <= group_rows && strip_doubles_ == 0) return kernels_->multiply_tiles(block, operands, pitches);
  for (int64_t row = 0; row < block.rows; row += group_rows) {
    StridedProduct group = block;
    group.keep_rows(row, group_rows);
    if (strip_doubles_ > 0) {
      double* const strips = scratch + panel_doubles_;
      kernels_->copy_strips({a, group.a.transposed(), 1, group.depth, group.rows, strips});
      operands.a = strips, pitches.a_strip = group.depth * kStripRows;
      group.a = {.row = 1, .column = kStripRows};
    }
    kernels_->multiply_tiles(group, operands, pitches);
  }
}

}  // namespace cotan::cpu

// How a product is cut: into cells for the threads, and those into blocks for the caches.
//
// A register tile uses each row of a panel for one strip of A, and each element of that strip for one panel. So B comes
// from L2 all the time, and A from further away once for each block of B:
//
//                                 column block: 4 panels or more
//                               ┌──────┬──────┬──────┬──────┐
//                  depth block  │░░░░░░│      │      │      │    a quarter of L2; so is the next one, being prefetched
//                 ┌───────────┐ └──────┴──────┴──────┴──────┘
//     strip of 6  │▒▒▒▒▒▒▒▒▒▒▒│ │██████│  →   │  →   │  →   │    █ is in registers, and ▒ in half of L1
//                 │     ↓     │ │                           │
//     row group   ├───────────┤ ├───────────────────────────┤    goes to the epilogue while it is in L2
//     row block   └───────────┘ └───────────────────────────┘    is one task
//
//     lanes   L2          depth x columns of a block
//       8     512 KiB       512 x 64      measured
//      16     1 MiB         256 x 256     derived
//      16     1.25 MiB      320 x 256     derived
//      16     2 MiB         512 x 256     derived
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// Each tile prefetches two rows of the next strip, so it takes three to cover one, and a fourth gives them time to
// come.
constexpr int64_t kFewestPanels = 4;
// An unpacked B is read along this many rows at once, few enough for the hardware prefetcher to follow.
constexpr int64_t kStreamedRows = 16;
// A block of a streamed B, which is whole panels or a piece of one. Its 128 KiB fit L2 twice, and take some 10 µs,
// beside which starting it is nothing.
constexpr int64_t kStreamedElements = 1 << 16;
// Packing a block of B is then about 1% of the work done with it.
constexpr int64_t kRowBlock = 768;
// With fewer tasks than this, a thread that runs slower keeps the others waiting, and shorter blocks are worth their
// cost.
constexpr int64_t kTasksPerCell = 4, kShortRowBlock = kRowBlock / 3;
// Further apart than this, each step of depth along a row of A would land on a cache line of its own.
constexpr int64_t kWidestDepthStride = 16;
// Cycles for each element, beside the multiply-adds: to move it from or to an outer cache, and to rearrange it on the
// way. A packed B counts as the second, since it comes from memory.
constexpr double kCyclesToMove = 0.25, kCyclesToCopy = 0.5;
// When fewer threads than this need a block of B, they copy it sooner than they could wait for each other.
constexpr int64_t kFewestSharers = 4;

/// Such an A is transposed a group of rows at a time.
bool is_column_major(const ProductShape& shape) {
  return is_contiguous(shape.a_rows) && shape.a_depth.is_uniform() && shape.a_depth.inner_stride() > kWidestDepthStride;
}

}  // namespace

/// Packing B once pays if cells are too short to repay their own copies, and if it then stays in the team's caches.
bool Product::shares_packing(int64_t row_parts) const {
  const bool needs_packing = !shape_.b_is_packed && !shape_.b_grain && batches_ == 1;
  return needs_packing && row_parts >= kFewestSharers && rows_ / row_parts < kShortRowBlock &&
         packed_floats() <= workers_ * l2_floats();
}

/// An estimate for the largest cell of one matrix.
double Product::cell_cycles(int64_t row_parts, int64_t column_parts, int64_t splits) const {
  const int64_t grains = ceil_div(ceil_div(shape_.columns, grain_.columns), column_parts);
  const double rows = ceil_div(rows_, row_parts), depth = ceil_div(depth_ + 1, splits);
  const double columns = std::min(round_up(shape_.columns, kernels_->lanes), grains * grain_.columns);
  const bool is_shared = shares_packing(row_parts);
  const double for_a = is_column_major(shape_) || shape_.a_is_made ? kCyclesToCopy : kCyclesToMove;
  const double for_b = is_shared ? kCyclesToMove + kCyclesToCopy / static_cast<double>(row_parts) : kCyclesToCopy;
  const double for_c = splits > 1 ? kCyclesPerPartial : kCyclesToMove;
  const double multiplying = depth * rows * columns / (2.0 * kernels_->lanes);  // a core starts two vectors in a cycle
  const int further_loops = (is_shared ? 1 : 0) + (splits > 1 ? 1 : 0);
  return multiplying + for_a * rows * depth + for_b * depth * columns + for_c * rows * columns +
         kHandOffCycles * further_loops;
}

/// Picks the grid of rows, columns and depth, one cell for each thread, whose slowest cell finishes first.
void Product::share_among_threads() {
  workers_ = useful_threads(threads_, batches_ * cell_cycles(1, 1, 1));
  // The matrices of a batch are cut only as far as it takes for all threads to get as many cells.
  const int64_t cells = batches_ >= kTasksPerCell * workers_ ? 1 : workers_ / std::gcd<int64_t>(workers_, batches_);
  const int64_t most_column_parts = ceil_div(shape_.columns, grain_.columns);
  double best = INFINITY;
  for (int64_t splits = 1; splits <= std::min(cells, kMostSplits); ++splits) {
    for (int64_t column_parts = 1; column_parts <= std::min(most_column_parts, cells / splits); ++column_parts) {
      const int64_t row_parts = std::min(ceil_div(rows_, kStripRows), cells / splits / column_parts);
      const double cycles = cell_cycles(row_parts, column_parts, splits);
      if (cycles >= best) continue;
      best = cycles;
      splits_ = splits, column_cut_.parts = column_parts, row_cut_.parts = row_parts;
    }
  }
}

void Product::choose_blocks() {
  const int64_t grains = ceil_div(ceil_div(shape_.columns, grain_.columns), column_cut_.parts);
  const Cell cell{.rows = ceil_div(rows_, row_cut_.parts),
                  .columns = grains * grain_.columns,
                  .depth = round_up(std::max<int64_t>(1, ceil_div(depth_, splits_)), grain_.depth)};
  supply_ = choose_supply(cell);
  copies_a_ = is_column_major(shape_) || shape_.a_is_made;
  row_group_ = copies_a_ ? kRowGroup / 2 : kRowGroup;  // the copy should stay in L2 beside a larger block

  // Each axis gets the fewest blocks that keep within its limit, and those are made equal.
  const int64_t deepest = std::max<int64_t>(1, deepest_block(cell) / grain_.depth) * grain_.depth;
  const int64_t depth_step = shape_.b_grain ? grain_.depth : Lookahead::kDepthPerPrefetch;
  depth_block_ = std::min(cell.depth, round_up(ceil_div(cell.depth, ceil_div(cell.depth, deepest)), depth_step));

  // However shallow B is, a group of rows of C should stay in L2 too.
  const int64_t widest = block_elements() / std::max(depth_block_, std::min(cell.rows, kRowGroup));
  column_cut_.blocks = ceil_div(grains, std::max<int64_t>(1, widest / grain_.columns));
  column_block_ = ceil_div(grains, column_cut_.blocks) * grain_.columns;

  const bool has_few_tasks = workers_ > 1 && column_cut_.blocks < kTasksPerCell;
  row_cut_.blocks = ceil_div(cell.rows, has_few_tasks ? kShortRowBlock : kRowBlock);
  lay_out_scratch(cell);
}

Product::Supply Product::choose_supply(const Cell& cell) const {
  if (shape_.b_grain) return Supply::Decoded;
  if (shape_.b_is_packed) {
    const bool is_used_once = half_kernels_ && rows_ <= kFewRows && is_contiguous(shape_.a_depth) && !shape_.a_is_made;
    return is_used_once ? Supply::Streamed : Supply::Packed;
  }
  const bool has_whole_vectors = !half_kernels_ && shape_.b_column_stride == 1 && shape_.b_depth.is_uniform() &&
                                 shape_.columns % kernels_->lanes == 0;
  if (has_whole_vectors && shape_.b_depth.inner_stride() == kernels_->panel_columns) return Supply::OnePanel;
  if (shares_packing(row_cut_.parts)) return Supply::Shared;
  return has_whole_vectors && cell.rows <= 2 * kStripRows ? Supply::Rows : Supply::Copied;
}

/// The most that a block of B may hold.
int64_t Product::block_elements() const {
  if (supply_ == Supply::Streamed) return kStreamedElements;
  if (copies_a_) return l2_floats() / 2;  // the copy is made again for each block, so they should be few
  return l2_floats() / 4;                 // this block and the next leave half of L2 to A and C
}

int64_t Product::deepest_block(const Cell& cell) const {
  const int64_t width = kernels_->panel_columns;
  if (supply_ == Supply::Streamed) return kStreamedElements / width;  // so a task reads one unbroken run of memory
  if (supply_ == Supply::Rows) return kStreamedRows;
  if (copies_a_) return kDeepestBlock / 2;  // for the same reason, wide rather than deep
  const int64_t fitting = block_elements() / std::min(cell.columns, kFewestPanels * width);
  return std::min(kDeepestBlock, round_up(fitting, Lookahead::kDepthPerPrefetch));
}

void Product::lay_out_scratch(const Cell& cell) {
  const int64_t block = whole_lines(depth_block_ * column_block_);
  const bool makes_blocks = supply_ == Supply::Copied || supply_ == Supply::Decoded;
  const bool has_f32_block = half_kernels_ ? rows_ > kFewRows : makes_blocks;
  halves_offset_ = has_f32_block ? block : 0;
  copy_offset_ = halves_offset_ + (half_kernels_ && makes_blocks ? whole_lines(block / 2) : 0);
  staged_offset_ = copy_offset_ + (copies_a_ ? row_group_ * odd_lines(depth_block_) : 0);
  worker_floats_ = staged_offset_;
  if (!shape_.c_is_transposed) return;
  // Sums that are not finished by one block of B wait there for the next.
  const int64_t staged_rows = std::min(cell.rows, cell.depth > depth_block_ ? kRowBlock : kRowGroup) + kStripRows;
  worker_floats_ += whole_lines(staged_rows * (column_block_ + kernels_->panel_columns));
}

}  // namespace cotan::cpu

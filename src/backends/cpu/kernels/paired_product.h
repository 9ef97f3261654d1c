// Large products with a quarter fewer multiplications, for cores whose adders lie idle beside their multipliers.
//
// Winograd's inner product takes two steps of depth with one multiplication and two more additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to a row of A or a column of B alone, and are summed beforehand. Half of each register
// tile is computed so and half plainly, which keeps both kinds of unit busy.
//
// The sums mix A and B, so for each block of depth, rows and columns are first scaled by powers of two to a largest
// magnitude from 1 to 2. A result's error is then in proportion to its own row's and column's largest elements, and not
// to its own terms. That is harmless unless those are outliers or infinities, so a tile that has such an uneven row or
// column is all computed plainly. A row or column of zeros gives zeros.
//
//      slab of A, scaled once          block of B             C
//     ┌─────────┬─────────┬───┐         ┌──┬──┐         ┌──┬──┬───────┐
//     │ strip   │         │   │         │▒▒│  │ depth   │▓▓│  │       │    ▒ is a panel, and stays in L1
//     │ strip   │         │   │         │▒▒│  │ block   │▓▓│  │       │      while all the strips pass
//     │ ...     │         │   │         └──┴──┘         │▓▓│  │       │
//     └─────────┴─────────┴───┘                         └──┴──┴───────┘
//     depth block                                        a task
#pragma once

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {

/// C[rows, columns] = A[rows, depth] B. The rows of A and of C are contiguous, and lie a pitch apart.
struct PairedShape {
  int64_t rows, columns, depth;
  int64_t a_pitch, c_pitch;
};

class PairedProduct {
 public:
  /// The blocks that B is asked for start at multiples of this, both ways.
  static constexpr int64_t kGrain = 32;

  /// Whether it can compute the product on the active instruction set.
  static bool takes(const PairedShape& shape);
  /// Whether it can, and is quicker than a `Product` on this machine.
  static bool suits(const PairedShape& shape);

  PairedProduct(const PairedShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, void* scratch) const;

 private:
  struct Slab;

  int64_t column_blocks() const { return ceil_div(shape_.columns, kGrain); }
  int64_t slab_floats() const;
  int64_t worker_floats() const;
  void scale_rows(const Slab& slab, const float* a) const;
  void run_task(const Slab& slab, int64_t task, int worker) const;

  PairedShape shape_;
  int threads_;
  Isa isa_;
  int64_t depth_block_;
  int64_t row_slabs_, slab_strips_, slab_blocks_;  // the last two are the most that a slab has
  int64_t row_parts_ = 1;                          // of a slab, if its blocks of columns alone would leave threads idle
};

}  // namespace cotan::cpu

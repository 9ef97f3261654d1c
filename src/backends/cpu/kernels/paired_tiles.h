// The vector code of a paired product: the scaled forms of its operands, and the register tile that multiplies them.
//
// Winograd's inner product takes two steps of depth with one multiplication and two more additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to a row of A or a column of B alone, and are summed beforehand. A tile is two vectors
// wide. They take turns, one being paired while the other is plain, which keeps both kinds of unit busy:
//
//     steps of depth    0  1    2  3    4  5    6  7
//     left vector       ·  ·    ╰──╯    ·  ·    ╰──╯       · is a plain step
//     right vector      ╰──╯    ·  ·    ╰──╯    ·  ·
//
// The sums mix A and B, so for each block of depth, every row and column is first scaled by a power of two to the same
// mean magnitude. A result's error is then in proportion to those means, and not to its own terms. That is harmless if
// many of its terms have two ordinary factors, which are no less than about a sixteenth of their means. A tile where
// that is not certain, because of outliers, infinities, NaN or many zeros, is computed plainly. So is one
// where two outliers are paired with each other, since their product would swamp the sum.
#pragma once

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu::paired {

/// Five rows of two vectors, two steps of B and two of A fill 16 registers.
inline constexpr int64_t kRows = 5;
/// The rows that are scaled together. With a block of B and the source of the next, they stay in L2.
inline constexpr int64_t kMostRows = 16 * kRows;
/// A panel so deep does not quite leave the strips room in L1, but cutting it in two would cost more.
inline constexpr int64_t kMostDepth = 384;

/// A strip is a cache line of factors, and then its scaled rows, a vector of each in turn.
constexpr int64_t strip_floats(int64_t depth) { return whole_lines(1) + whole_lines(kRows * depth); }
/// A block of B is its scaled panels, and then three factors for each column.
constexpr int64_t block_floats(int64_t depth, int64_t columns) { return whole_lines((depth + 3) * columns); }

/// Up to kMostRows rows of A, over one block of depth. One of the strides is 1.
struct RowsOfA {
  const float* data;
  int64_t rows, depth, row_stride, depth_stride;
};

/// Strips times a block. C = clamp(product + bias + addend), as in a `BlockProduct`.
struct Sweep {
  const float *strips, *block;
  int64_t rows, columns, depth;
  float* c;
  int64_t c_pitch;
  const float *bias, *addend;
  float low, high;
};

/// Runs of memory that will be scaled next. Each tile prefetches a piece of one.
struct Upcoming {
  const float* run = nullptr;
  int64_t runs = 0, run_floats = 0, run_stride = 0, piece_floats = 0;
  int64_t done = 0;  // of this run
};

struct Kernels {
  void (*scale_rows)(const RowsOfA& a, float* strips);
  /// Takes panels as a `PanelSource` writes them, and scales them where they lie.
  void (*scale_block)(float* block, int64_t depth, int64_t columns);
  void (*multiply)(const Sweep& sweep, Upcoming& upcoming);
};

/// Null where a panel is not two vectors wide. Depths and columns must be multiples of its width.
const Kernels* kernels_for(Isa isa);

}  // namespace cotan::cpu::paired

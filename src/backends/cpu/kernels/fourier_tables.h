// The factors of a Fourier transform's length, and the roots of unity that its kernels read. T is float or double, and
// a complex number in a table is two of them.
#pragma once

#include <cstdint>
#include <vector>

namespace cotan::cpu {

/// A pass of an odd radix costs about that many cycles for each point. Beyond this, a convolution costs fewer.
inline constexpr int64_t kLargestRadix = 97;

/// Whether no prime factor is above kLargestRadix.
bool is_smooth(int64_t length);

/// For a transform of a smooth length in place, by decimation in time.
template <class T>
struct LaneTables {
  /// Joins `radix` neighbouring transforms of `span` points into one.
  struct Pass {
    int64_t radix, span;
    std::vector<T> twiddles;  ///< [span, radix - 1]: what point j of each transform but the first is multiplied by.
    std::vector<T> waves;     ///< For an odd radix, [radix / 2, radix / 2]: its roots to the power (j + 1) (k + 1).
  };

  LaneTables() = default;
  explicit LaneTables(int64_t length);

  int64_t length = 0;
  std::vector<Pass> passes;
  /// Where each point must lie at first, for the result to come out in order. One more entry is `length` itself.
  std::vector<int32_t> slots;
};

/// The height of the matrix that suits a smooth length best, or 0 if none has both sides of at least `lanes`.
/// It is at most the width.
int64_t matrix_height(int64_t length, int64_t lanes);

/// For a transform of points that are seen as a matrix. Between its two steps, the point in row k and column j is
/// multiplied by the root to the power j k. That is the product of an entry of each table, so neither is large.
template <class T>
struct MatrixTables {
  MatrixTables() = default;
  MatrixTables(int64_t length, int64_t lanes);

  int64_t height() const { return column.length; }
  int64_t width() const { return row.length; }

  LaneTables<T> column, row;
  std::vector<T> by_block;  ///< [block of columns, k], for the block's first column.
  std::vector<T> by_lane;   ///< [k, real or imaginary, lane], for the first block.
};

/// Where a block of `lanes` out of `count` starts. The last one overlaps its neighbour, so that all are whole.
constexpr int64_t block_start(int64_t block, int64_t lanes, int64_t count) {
  return (block + 1) * lanes <= count ? block * lanes : count - lanes;
}

/// -i exp(-2 pi i k / length), for k up to a quarter of an even length. See `FourierKernels::untangle`.
template <class T>
std::vector<T> untangling_roots(int64_t length);

/// The least length from `least` on that has only small factors, and a matrix of whole vectors on any machine.
int64_t quick_length(int64_t least);

}  // namespace cotan::cpu

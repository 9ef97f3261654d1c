// The sizes and strides of a batch of matrix products, and the parts that it can be cut into.
#pragma once

#include <algorithm>
#include <cstdint>

namespace cotan::cpu {

/// Where the elements of a batch of matrices lie in an array. A stride may be 0, or negative.
struct MatrixPlaces {
  int64_t first = 0, matrix = 0, row = 0, column = 0;

  int64_t at(int64_t index, int64_t i, int64_t j) const { return first + index * matrix + i * row + j * column; }
  MatrixPlaces transposed() const { return {.first = first, .matrix = matrix, .row = column, .column = row}; }
};

/// C[rows, columns] = A[rows, depth] B[depth, columns], for each of `matrices`. No size is 0.
struct StridedProduct {
  int64_t matrices = 1, rows = 1, columns = 1, depth = 1;
  MatrixPlaces a, b, c;

  /// The same sums, as Cᵀ = Bᵀ Aᵀ.
  StridedProduct transposed() const {
    return {matrices, columns, rows, depth, b.transposed(), a.transposed(), c.transposed()};
  }

  // Each keeps up to `most` indices of one axis, from `first` on.
  void keep_matrices(int64_t first, int64_t most) {
    matrices = std::min(most, matrices - first);
    a.first += first * a.matrix, b.first += first * b.matrix, c.first += first * c.matrix;
  }
  void keep_rows(int64_t first, int64_t most) {
    rows = std::min(most, rows - first);
    a.first += first * a.row, c.first += first * c.row;
  }
  void keep_columns(int64_t first, int64_t most) {
    columns = std::min(most, columns - first);
    b.first += first * b.column, c.first += first * c.column;
  }
  void keep_depth(int64_t first, int64_t most) {
    depth = std::min(most, depth - first);
    a.first += first * a.column, b.first += first * b.row;
  }
};

}  // namespace cotan::cpu

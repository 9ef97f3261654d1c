// Solves a triangular system in f64, by blocks: small triangles by substitution, and what lies between by products.
#pragma once

#include "backends/cpu/kernels/f64_product.h"

namespace cotan::cpu {

/// Triangles up to this size need no products, and so no scratch memory.
inline constexpr int64_t kSmallTriangle = 16;

/// One half of a square. The other is never read.
struct TriangularBlock {
  MatrixBlock<const double> square;
  bool lower, unit_diagonal;
};

/// What `add_product` needs.
struct ProductResources {
  void* scratch;
  int threads;
};

template <class Element>
MatrixBlock<Element> part_of(const MatrixBlock<Element>& block, int64_t row, int64_t column, int64_t rows,
                             int64_t columns) {
  return {block.data + row * block.row_stride + column * block.column_stride, rows, columns, block.row_stride,
          block.column_stride};
}

inline MatrixBlock<const double> read_only(const MatrixBlock<double>& block) {
  return {block.data, block.rows, block.columns, block.row_stride, block.column_stride};
}

inline MatrixBlock<const double> transpose_of(const MatrixBlock<const double>& block) {
  return {block.data, block.columns, block.rows, block.column_stride, block.row_stride};
}

/// Where to cut a size in two. The first part is a whole number of `unit`s, which keeps the products' tiles full.
constexpr int64_t first_half(int64_t size, int64_t unit) { return (size / 2 + unit - 1) / unit * unit; }

/// Overwrites the right sides, whose rows are contiguous, with the solutions.
void solve_in_place(const TriangularBlock& triangle, const MatrixBlock<double>& sides,
                    const ProductResources& resources);

}  // namespace cotan::cpu

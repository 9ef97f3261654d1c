// Products of f64 matrices that lie in any strides, such as the blocks of a matrix that is being factorised.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cotan::cpu {

/// Element [i, j] is at data[i * row_stride + j * column_stride].
template <class Element>
struct MatrixBlock {
  Element* data;
  int64_t rows, columns, row_stride, column_stride;
};

/// Enough for a product of any size on so many threads. It is a whole number of cache lines.
size_t f64_product_scratch_bytes(int threads);

/// C += alpha A B, on as many of `threads` as the size repays. Any size may be 0. One of C's strides must be 1, and C
/// shares no element with A or B. `scratch` is aligned to a cache line. Allocates nothing, and repeats bit for bit.
void add_product(double alpha, const MatrixBlock<const double>& a, const MatrixBlock<const double>& b,
                 const MatrixBlock<double>& c, void* scratch, int threads);

}  // namespace cotan::cpu

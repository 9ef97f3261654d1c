// Batched matrix products of strided operands: f32, but for a B that may be f16 or bf16.
//
// As with every kernel here, sizes and strides count elements, results overlap no operand unless that is allowed in so
// many words, and running allocates nothing: scratch memory comes from the caller, aligned to a cache line. A plan is
// immutable, so several threads may run it at once, each with its own scratch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "backends/cpu/kernels/epilogue.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

struct MatrixStrides {
  int64_t row, column;
};

/// One leading axis. A stride of 0 broadcasts that operand.
struct BatchAxis {
  int64_t size, a_stride, b_stride, c_stride;
};

/// A packed B is the same for the whole batch, and its strides are ignored.
enum class MatrixLayout {
  Strided,
  Packed,           // what `pack_matrix` made of B
  PackedTranspose,  // what it made of B's transpose, which is packed again a block at a time
};

/// C[m, n] = A[m, k] B[k, n], for each index of the batch axes.
struct GemmShape {
  int64_t m, n, k;
  MatrixStrides a, b;
  int64_t c_row_stride;
  std::vector<BatchAxis> batch;  // outermost first
  MatrixLayout b_layout = MatrixLayout::Strided;
  DType b_type = DType::F32;
  bool may_pair = false;  // whether a `PairedProduct`, which rounds differently, may take it
};

class Gemm {
 public:
  Gemm(const GemmShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const float* a, const void* b, float* c, const Epilogue& epilogue, void* scratch) const;

 private:
  // One of the three.
  std::shared_ptr<const class Product> product_;
  std::shared_ptr<const class RowProduct> row_product_;
  std::shared_ptr<const class PairedGemm> paired_;
};

/// A [k, n] matrix of f32, f16 or bf16.
struct Matrix {
  int64_t k, n;
  MatrixStrides strides;
  DType dtype = DType::F32;
};

/// Rearranges a matrix for use as B, in its own type. Element [i, j] goes to j / W * k * W + i * W + j % W, where W is
/// the active instruction set's `panel_columns`.
int64_t packed_matrix_elements(const Matrix& matrix);
void pack_matrix(const Matrix& matrix, const void* b, void* packed, int threads);
/// The inverse, on the calling thread.
void unpack_matrix(const Matrix& matrix, const void* packed, void* b);

}  // namespace cotan::cpu

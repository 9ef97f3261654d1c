// Batched matrix products of strided f32 operands.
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

namespace cotan::cpu {

struct MatrixStrides {
  int64_t row, column;
};

/// One leading axis. A stride of 0 broadcasts that operand.
struct BatchAxis {
  int64_t size, a_stride, b_stride, c_stride;
};

/// C[m, n] = A[m, k] B[k, n], for each index of the batch axes.
struct GemmShape {
  int64_t m, n, k;
  MatrixStrides a, b;
  int64_t c_row_stride;
  std::vector<BatchAxis> batch;  // outermost first
  /// B comes from pack_matrix, and is the same for the whole batch. Its strides are then ignored.
  bool b_is_packed = false;
};

class Gemm {
 public:
  Gemm(const GemmShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const float* a, const float* b, float* c, const Epilogue& epilogue, void* scratch) const;

 private:
  std::shared_ptr<const class Product> product_;
};

/// Rearranges a [k, n] matrix for use as B. The format depends on k, n and the active instruction set alone.
int64_t packed_matrix_floats(int64_t k, int64_t n);
void pack_matrix(const float* b, int64_t k, int64_t n, MatrixStrides strides, float* packed, int threads);

}  // namespace cotan::cpu

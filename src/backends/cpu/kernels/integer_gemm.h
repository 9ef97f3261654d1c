// Exact matrix products of 8-bit integers. The conventions of gemm.h hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/integer_epilogue.h"

namespace cotan::cpu {

/// `batch` matrices of [k, n] bytes.
struct IntegerMatrices {
  int64_t batch = 1, k, n;
  bool is_signed = true;
  MatrixStrides strides;
  int64_t batch_stride = 0;
};

/// Rearranges matrices for use as B. The format depends on batch, k and n alone. It is quick enough to do at every run,
/// for a B that is not frozen.
int64_t packed_bytes(const IntegerMatrices& matrices);
void pack_integer_matrices(const IntegerMatrices& matrices, const void* b, void* packed, int threads);
void unpack_integer_matrices(const IntegerMatrices& matrices, const void* packed, void* b);

/// C[g, m, n] = (A[g, m, k] - its zero point) (B[g, k, n] - its zero points). C is dense. Each g has a B of its own, so
/// a batch that shares one belongs in m. All share the zero points and the epilogue's columns.
struct IntegerGemmShape {
  int64_t batch = 1, m, n, k;
  bool a_is_signed = false, b_is_signed = true;
  int64_t a_row_stride, a_batch_stride = 0;  // a row of A is contiguous
};

class IntegerGemm {
 public:
  IntegerGemm(const IntegerGemmShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const IntegerOperands& operands, void* c, const IntegerEpilogue& epilogue, void* scratch) const;

 private:
  std::shared_ptr<const class IntegerProduct> product_;
};

}  // namespace cotan::cpu

// States a batched GEMM as a Product.
#include "backends/cpu/kernels/gemm.h"

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {
namespace {

ProductShape describe(const GemmShape& shape) {
  ProductShape product{.a_depth = {{shape.k, shape.a.column}},
                       .b_depth = {{shape.k, shape.b.row}},
                       .columns = shape.n,
                       .b_column_stride = shape.n == 1 ? 1 : shape.b.column,
                       .b_is_packed = shape.b_is_packed};
  // Inner batch axes that share one B are just more rows, except that a column-major A is copied a matrix at a time.
  size_t batched = shape.batch.size();
  while (batched > 0 && !(shape.a.row == 1 && shape.m > 1 && !shape.b_is_packed) &&
         (shape.b_is_packed || shape.batch[batched - 1].b_stride == 0 || shape.batch[batched - 1].size == 1))
    --batched;
  for (size_t index = 0; index < shape.batch.size(); ++index) {
    const BatchAxis& axis = shape.batch[index];
    (index < batched ? product.a_batch : product.a_rows).append({axis.size, axis.a_stride});
    (index < batched ? product.c_batch : product.c_rows).append({axis.size, axis.c_stride});
    if (index < batched) product.b_batch.append({axis.size, axis.b_stride});
  }
  product.a_rows.append({shape.m, shape.a.row});
  product.c_rows.append({shape.m, shape.c_row_stride});
  return product;
}

Product packer(int64_t k, int64_t n, MatrixStrides strides, int threads) {
  return {describe({.m = 0, .n = n, .k = k, .b = strides}), threads};
}

}  // namespace

Gemm::Gemm(const GemmShape& shape, int threads) : product_(std::make_shared<Product>(describe(shape), threads)) {}

size_t Gemm::scratch_bytes() const { return product_->scratch_floats() * sizeof(float); }

void Gemm::run(const float* a, const float* b, float* c, const Epilogue& epilogue, void* scratch) const {
  product_->run(a, b, c, epilogue, static_cast<float*>(scratch));
}

int64_t packed_matrix_floats(int64_t k, int64_t n) { return packer(k, n, {n, 1}, 1).packed_floats(); }

void pack_matrix(const float* b, int64_t k, int64_t n, MatrixStrides strides, float* packed, int threads) {
  packer(k, n, strides, threads).pack(b, packed);
}

}  // namespace cotan::cpu

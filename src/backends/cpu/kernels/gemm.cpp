// States a batched GEMM as a Product.
#include "backends/cpu/kernels/gemm.h"

#include <algorithm>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/row_product.h"

namespace cotan::cpu {
namespace {

void describe_b(const GemmShape& shape, ProductShape& product) {
  const int64_t width = microkernels(active_isa()).panel_columns;
  // The rows of a packed transpose are its columns here, and its panels are runs of the depth.
  const bool is_transpose = shape.b_layout == MatrixLayout::PackedTranspose;
  product.b_depth = is_transpose ? IndexMap{{ceil_div(shape.k, width), shape.n * width}, {width, 1}}
                                 : IndexMap{{shape.k, shape.b.row}};
  product.b_column_stride = is_transpose ? width : shape.b.column;
  if (shape.n == 1) product.b_column_stride = 1;
  product.b_is_packed = shape.b_layout == MatrixLayout::Packed;
  product.b_type = shape.b_type;
}

ProductShape describe(const GemmShape& shape) {
  ProductShape product{.a_depth = {{shape.k, shape.a.column}}, .columns = shape.n};
  describe_b(shape, product);
  const bool is_packed = shape.b_layout != MatrixLayout::Strided;
  // Inner batch axes that share one B are just more rows, except that a column-major A is copied a matrix at a time.
  size_t batched = shape.batch.size();
  while (batched > 0 && !(shape.a.row == 1 && shape.m > 1 && !is_packed) &&
         (is_packed || shape.batch[batched - 1].b_stride == 0 || shape.batch[batched - 1].size == 1))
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

Product packer(const Matrix& matrix, int threads) {
  return {describe({.m = 0, .n = matrix.n, .k = matrix.k, .b = matrix.strides, .b_type = matrix.dtype}), threads};
}

bool is_row_product(const GemmShape& shape, int threads) {
  const bool is_one_row = shape.m == 1 && std::ranges::all_of(shape.batch, [](auto& axis) { return axis.size == 1; });
  return is_one_row && shape.a.column == 1 && shape.b_layout == MatrixLayout::Packed &&
         RowProduct::suits(shape.k, shape.n, threads);
}

}  // namespace

Gemm::Gemm(const GemmShape& shape, int threads) {
  if (is_row_product(shape, threads)) {
    row_product_ = std::make_shared<RowProduct>(shape.k, shape.n, shape.b_type, threads);
  } else {
    product_ = std::make_shared<Product>(describe(shape), threads);
  }
}

size_t Gemm::scratch_bytes() const { return product_ ? product_->scratch_floats() * sizeof(float) : 0; }

void Gemm::run(const float* a, const void* b, float* c, const Epilogue& epilogue, void* scratch) const {
  if (row_product_) return row_product_->run(a, b, c, epilogue);
  product_->run(a, b, c, epilogue, static_cast<float*>(scratch));
}

int64_t packed_matrix_elements(const Matrix& matrix) {
  return packer(matrix, 1).packed_floats() * static_cast<int64_t>(sizeof(float) / size_of(matrix.dtype));
}

void pack_matrix(const Matrix& matrix, const void* b, void* packed, int threads) {
  packer(matrix, threads).pack(b, packed);
}

void unpack_matrix(const Matrix& matrix, const void* packed, void* b) { packer(matrix, 1).unpack(packed, b); }

}  // namespace cotan::cpu

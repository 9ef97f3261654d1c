// States a batched GEMM as a Product.
#include "backends/cpu/kernels/gemm.h"

#include <algorithm>

#include "backends/cpu/kernels/paired_product.h"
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

PairedShape paired_shape(const GemmShape& shape) {
  const bool is_strided = shape.b_layout == MatrixLayout::Strided;
  return {.rows = shape.m,
          .columns = shape.n,
          .depth = shape.k,
          .a_row_stride = shape.a.row,
          .a_depth_stride = shape.a.column,
          .b_depth_stride = is_strided ? shape.b.row : 0,
          .b_column_stride = is_strided ? shape.b.column : 1,
          .c_pitch = shape.c_row_stride};
}

bool is_paired(const GemmShape& shape, int threads) {
  return shape.may_pair && shape.batch.empty() &&
         (shape.b_layout != MatrixLayout::Strided || shape.b_type == DType::F32) &&
         PairedProduct::suits(paired_shape(shape), threads);
}

}  // namespace

/// Hands a `PairedProduct` a strided matrix, or the blocks of a packed one or of its transpose.
class PairedGemm {
 public:
  PairedGemm(const GemmShape& shape, int threads)
      : shape_(shape),
        product_(paired_shape(shape), threads),
        kernels_(microkernels(active_isa())),
        halves_(shape.b_type == DType::F32 ? nullptr : &half_microkernels(active_isa(), shape.b_type)) {}

  size_t scratch_bytes() const { return product_.scratch_bytes(); }

  void run(const float* a, const void* b, float* c, const Epilogue& epilogue, void* scratch) const {
    if (shape_.b_layout == MatrixLayout::Strided)
      return product_.run(a, static_cast<const float*>(b), c, epilogue, scratch);
    const auto fetch = [&](const PanelBlock& block, float* panels) {
      shape_.b_layout == MatrixLayout::Packed ? copy(b, block, panels) : transpose(b, block, panels);
    };
    product_.run(a, {.decode = fetch}, c, epilogue, scratch);
  }

 private:
  void read(const void* b, int64_t offset, int64_t count, float* to) const {
    if (halves_) return halves_->widen(static_cast<const uint16_t*>(b) + offset, count, to);
    std::copy_n(static_cast<const float*>(b) + offset, count, to);
  }

  void copy(const void* b, const PanelBlock& block, float* panels) const {
    const int64_t width = kernels_.panel_columns;
    for (int64_t column = 0; column < block.columns; column += width) {
      read(b, (block.first_column + column) * shape_.k + block.first_depth * width, block.depth * width,
           panels + column * block.depth);
    }
  }

  /// Each of its panels has some steps of the depth, in squares that lie one after another.
  void transpose(const void* b, const PanelBlock& block, float* panels) const {
    const int64_t width = kernels_.panel_columns;
    alignas(kCacheLineBytes) float square[kWidestPanel * kWidestPanel];
    for (int64_t step = 0; step < block.depth; step += width) {
      for (int64_t column = 0; column < block.columns; column += width) {
        read(b, (block.first_depth + step) * shape_.n + (block.first_column + column) * width, width * width, square);
        kernels_.transpose(square, width, width, width, panels + column * block.depth + step * width, width);
      }
    }
  }

  GemmShape shape_;
  PairedProduct product_;
  const Microkernels& kernels_;
  const HalfMicrokernels* halves_;  // null if B is f32
};

Gemm::Gemm(const GemmShape& shape, int threads) {
  if (is_row_product(shape, threads)) {
    row_product_ = std::make_shared<RowProduct>(shape.k, shape.n, shape.b_type, threads);
  } else if (is_paired(shape, threads)) {
    paired_ = std::make_shared<PairedGemm>(shape, threads);
  } else {
    product_ = std::make_shared<Product>(describe(shape), threads);
  }
}

size_t Gemm::scratch_bytes() const {
  if (paired_) return paired_->scratch_bytes();
  return product_ ? product_->scratch_floats() * sizeof(float) : 0;
}

void Gemm::run(const float* a, const void* b, float* c, const Epilogue& epilogue, void* scratch) const {
  if (row_product_) return row_product_->run(a, b, c, epilogue);
  if (paired_) return paired_->run(a, b, c, epilogue, scratch);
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

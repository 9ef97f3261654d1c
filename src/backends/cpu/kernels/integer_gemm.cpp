// States a batch of integer matrix products as an IntegerProduct.
#include "backends/cpu/kernels/integer_gemm.h"

#include "backends/cpu/kernels/integer_product.h"
#include "backends/cpu/kernels/pieces.h"

namespace cotan::cpu {
namespace {

WeightMatrices as_weights(const IntegerMatrices& matrices) {
  return {.count = matrices.batch,
          .channels = matrices.k,
          .columns = matrices.n,
          .matrix_stride = matrices.batch_stride,
          .channel_stride = matrices.strides.row,
          .column_stride = matrices.strides.column,
          .is_signed = matrices.is_signed};
}

IntegerProductShape as_product(const IntegerGemmShape& shape) {
  return {.matrices = shape.batch,
          .images = 1,
          .window = {WindowAxis{}, WindowAxis{}, WindowAxis{.input = shape.m, .output = shape.m}},
          .channels = shape.k,
          .columns = shape.n,
          .a_matrix_stride = shape.a_batch_stride,
          .a_pixel_stride = shape.a_row_stride,
          .a_is_signed = shape.a_is_signed,
          .b_is_signed = shape.b_is_signed,
          .is_grouped = false};
}

}  // namespace

int64_t packed_bytes(const IntegerMatrices& matrices) { return panels_bytes(as_weights(matrices)); }

void pack_integer_matrices(const IntegerMatrices& matrices, const void* b, void* packed, int threads) {
  if (matrices.batch > 1) return pack_panels(as_weights(matrices), b, packed, threads);
  const PieceShape shape{matrices.n, matrices.strides.column, kIntegerPanelColumns, matrices.k, matrices.strides.row};
  pack_in_pieces(b, shape, [&](int64_t first, int64_t count) {
    WeightMatrices piece = as_weights(matrices);
    piece.columns = count;
    pack_panels(piece, static_cast<const uint8_t*>(b) + first * shape.channel_stride,
                static_cast<uint8_t*>(packed) + first / kIntegerPanelColumns * PanelLayout(matrices.k).bytes, threads);
  });
}

void unpack_integer_matrices(const IntegerMatrices& matrices, const void* packed, void* b) {
  unpack_panels(as_weights(matrices), packed, b);
}

IntegerGemm::IntegerGemm(const IntegerGemmShape& shape, int threads)
    : product_(std::make_shared<IntegerProduct>(as_product(shape), threads)) {}

size_t IntegerGemm::scratch_bytes() const { return product_->scratch_bytes(); }

void IntegerGemm::run(const IntegerOperands& operands, void* c, const IntegerEpilogue& epilogue, void* scratch) const {
  product_->run(operands, c, epilogue, scratch);
}

}  // namespace cotan::cpu

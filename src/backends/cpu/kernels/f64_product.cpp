// States a product of blocks as a `StridedGemm`.
#include "backends/cpu/kernels/f64_product.h"

#include "backends/cpu/kernels/strided_gemm.h"

namespace cotan::cpu {

size_t f64_product_scratch_bytes(int threads) { return StridedGemm::most_scratch_bytes(threads); }

void add_product(double alpha, const MatrixBlock<const double>& a, const MatrixBlock<const double>& b,
                 const MatrixBlock<double>& c, void* scratch, int threads) {
  if (c.rows == 0 || c.columns == 0 || a.columns == 0) return;
  const auto places = [](const auto& block) {
    return MatrixPlaces{.row = block.row_stride, .column = block.column_stride};
  };
  const StridedProduct product{
      .rows = c.rows, .columns = c.columns, .depth = a.columns, .a = places(a), .b = places(b), .c = places(c)};
  StridedGemm(DType::F64, product, {}, threads).run({a.data, b.data, c.data, alpha, true}, {}, scratch);
}

}  // namespace cotan::cpu

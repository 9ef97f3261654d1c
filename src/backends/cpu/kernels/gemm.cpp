// States a batched GEMM as a Product.
#include "backends/cpu/kernels/gemm.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

// Further apart than this, each step of depth along a row of A would land on a cache line of its own.
constexpr int64_t kWidestDepthStride = 16;
// The piece of A that one task transposes.
constexpr int64_t kTransposedRows = 64, kTransposedDepth = 256;

/// A copy of a column-major A, row by row, in scratch memory.
class RowMajorCopy {
 public:
  /// Changes `shape` to describe the copy.
  RowMajorCopy(GemmShape& shape, int threads)
      : kernels_(&microkernels(active_isa())),
        rows_(shape.m),
        depth_(shape.k),
        depth_stride_(shape.a.column),
        pitch_(odd_lines(shape.k)) {
    for (const BatchAxis& axis : shape.batch)
      if (axis.a_stride != 0) matrices_.append({axis.size, axis.a_stride});
    int64_t stride = rows_ * pitch_;
    for (auto axis = shape.batch.rbegin(); axis != shape.batch.rend(); ++axis) {
      if (axis->a_stride == 0) continue;
      axis->a_stride = stride;
      stride *= axis->size;
    }
    shape.a = {pitch_, 1};
    threads_ = useful_threads(threads, static_cast<double>(floats()));
  }

  int64_t floats() const { return matrices_.size() * rows_ * pitch_; }

  void run(const float* a, float* copy) const {
    const int64_t down = ceil_div(rows_, kTransposedRows), across = ceil_div(depth_, kTransposedDepth);
    parallel_for(threads_, matrices_.size() * down * across, [&](int64_t task, int) {
      const int64_t matrix = task / (down * across);
      const int64_t row = task / across % down * kTransposedRows, k = task % across * kTransposedDepth;
      kernels_->transpose(a + matrices_[matrix] + k * depth_stride_ + row, depth_stride_,
                          std::min(kTransposedDepth, depth_ - k), std::min(kTransposedRows, rows_ - row),
                          copy + (matrix * rows_ + row) * pitch_ + k, pitch_);
    });
  }

 private:
  const Microkernels* kernels_;
  int64_t rows_, depth_, depth_stride_, pitch_;
  IndexMap matrices_;
  int threads_;
};

ProductShape describe(const GemmShape& shape) {
  ProductShape product{.a_depth = {{shape.k, shape.a.column}},
                       .b_depth = {{shape.k, shape.b.row}},
                       .columns = shape.n,
                       .b_column_stride = shape.n == 1 ? 1 : shape.b.column,
                       .b_is_packed = shape.b_is_packed};
  // Inner batch axes that share one B are just more rows.
  size_t batched = shape.batch.size();
  while (batched > 0 &&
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

struct Gemm::Plan {
  std::optional<RowMajorCopy> copy;
  Product product;
};

Gemm::Gemm(const GemmShape& shape, int threads) {
  GemmShape actual = shape;
  std::optional<RowMajorCopy> copy;
  if (shape.a.row == 1 && shape.a.column > kWidestDepthStride && shape.k > kWidestDepthStride)
    copy.emplace(actual, threads);
  plan_ = std::make_shared<Plan>(Plan{copy, Product(describe(actual), threads)});
}

size_t Gemm::scratch_bytes() const {
  return (plan_->product.scratch_floats() + (plan_->copy ? plan_->copy->floats() : 0)) * sizeof(float);
}

void Gemm::run(const float* a, const float* b, float* c, const Epilogue& epilogue, void* scratch) const {
  auto* floats = static_cast<float*>(scratch);
  if (plan_->copy) {
    float* copy = floats + plan_->product.scratch_floats();
    plan_->copy->run(a, copy);
    a = copy;
  }
  plan_->product.run(a, b, c, epilogue, floats);
}

int64_t packed_matrix_floats(int64_t k, int64_t n) { return packer(k, n, {n, 1}, 1).packed_floats(); }

void pack_matrix(const float* b, int64_t k, int64_t n, MatrixStrides strides, float* packed, int threads) {
  packer(k, n, strides, threads).pack(b, packed);
}

}  // namespace cotan::cpu

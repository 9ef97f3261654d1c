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
// Rows of a column-major A that are read side by side, few enough for the hardware prefetcher to follow.
constexpr int64_t kCopiedDepth = 32;

/// A copy of a column-major A as [k / kCopiedDepth, m, kCopiedDepth], which is both read and written in long runs.
class BlockedCopy {
 public:
  /// Changes the strides of A's batches and rows to the copy's.
  BlockedCopy(GemmShape& shape, int threads)
      : kernels_(&microkernels(active_isa())),
        rows_(shape.m),
        depth_(shape.k),
        depth_stride_(shape.a.column),
        blocks_(ceil_div(shape.k, kCopiedDepth)),
        block_floats_(odd_lines(shape.m * kCopiedDepth)),
        threads_(threads) {
    for (const BatchAxis& axis : shape.batch)
      if (axis.a_stride != 0) matrices_.append({axis.size, axis.a_stride});
    int64_t stride = blocks_ * block_floats_;
    for (auto axis = shape.batch.rbegin(); axis != shape.batch.rend(); ++axis) {
      if (axis->a_stride == 0) continue;
      axis->a_stride = stride;
      stride *= axis->size;
    }
    shape.a.row = kCopiedDepth;
  }

  int64_t floats() const { return matrices_.size() * blocks_ * block_floats_; }

  IndexMap depth() const {
    IndexMap map{{blocks_, block_floats_}, {kCopiedDepth, 1}};
    map.truncate(depth_);
    return map;
  }

  void run(const float* a, float* copy) const {
    const auto cycles = static_cast<double>(block_floats_) / 2;
    parallel_ranges(threads_, matrices_.size() * blocks_, cycles, [&](int64_t begin, int64_t end, int) {
      for (int64_t block = begin; block < end; ++block) {
        const int64_t k = block % blocks_ * kCopiedDepth;
        kernels_->transpose(a + matrices_[block / blocks_] + k * depth_stride_, depth_stride_,
                            std::min(kCopiedDepth, depth_ - k), rows_, copy + block * block_floats_, kCopiedDepth);
      }
    });
  }

 private:
  const Microkernels* kernels_;
  int64_t rows_, depth_, depth_stride_, blocks_, block_floats_;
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
  std::optional<BlockedCopy> copy;
  Product product;
};

Gemm::Gemm(const GemmShape& shape, int threads) {
  GemmShape actual = shape;
  std::optional<BlockedCopy> copy;
  if (shape.a.row == 1 && shape.a.column > kWidestDepthStride && shape.k > kWidestDepthStride)
    copy.emplace(actual, threads);
  ProductShape product = describe(actual);
  if (copy) product.a_depth = copy->depth();
  plan_ = std::make_shared<Plan>(Plan{copy, Product(product, threads)});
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

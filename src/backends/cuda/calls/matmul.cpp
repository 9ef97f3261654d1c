// Matrix products: by cuBLASLt, or else by a plain tiled kernel, which also has the integers.
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/product_sum.h"
#include "backends/cuda/cublas.h"

namespace cotan::cuda {
namespace {

constexpr int kSide = 16;

constexpr std::string_view kTiledProduct = R"(
struct Matrices { const T* data; i64 batch_stride, row_stride, column_stride; };

INLINE Held<T> entry(const Matrices& matrices, i64 batch, i64 row, i64 column) {
  const T* matrix = matrices.data + batch * matrices.batch_stride;
  return held(matrix[row * matrices.row_stride + column * matrices.column_stride]);
}

KERNEL(kSide * kSide)(Matrices left, Matrices right, Result* result, i64 rows, i64 columns, i64 depth) {
  __shared__ Held<T> left_tile[kSide][kSide], right_tile[kSide][kSide];
  const i64 across = (columns + kSide - 1) / kSide, down = (rows + kSide - 1) / kSide;
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const i64 column = blockIdx.x % across * kSide + x, row = blockIdx.x / across % down * kSide + y;
  const i64 batch = blockIdx.x / across / down;
  Held<T> sum = 0;
  for (i64 start = 0; start < depth; start += kSide) {
    left_tile[y][x] = row < rows && start + x < depth ? entry(left, batch, row, start + x) : 0;
    right_tile[y][x] = column < columns && start + y < depth ? entry(right, batch, start + y, column) : 0;
    __syncthreads();
    Held<T> part = 0;
    for (int k = 0; k < kSide; ++k) part = op_add(part, op_mul(left_tile[y][k], right_tile[k][x]));
    sum = op_add(sum, part);
    __syncthreads();
  }
  if (row < rows && column < columns) put(result[(batch * rows + row) * columns + column], sum);
}
)";

StackProduct stacks_of(const Site& site) {
  const auto& [shape, dtype] = site.node().results[0];
  return {.left_memory = site.operand(0),
          .right_memory = site.operand(1),
          .left = *as_matrices(site.view(0)),
          .right = *as_matrices(site.view(1)),
          .batch = shape.element_count() / shape[-1] / shape[-2],
          .factor_dtype = site.dtype(0),
          .dtype = dtype};
}

}  // namespace

void multiply_by_tiles(Site& site, const StackProduct& stacks, const Argument& result) {
  Arguments arguments;
  for (const auto& [memory, matrices] :
       {std::pair(stacks.left_memory, stacks.left), {stacks.right_memory, stacks.right}}) {
    arguments.insert(arguments.end(), {memory, matrices.batch_stride, matrices.is_transposed ? 1 : matrices.line_stride,
                                       matrices.is_transposed ? matrices.line_stride : 1});
  }
  const int64_t rows = stacks.left.rows, columns = stacks.right.columns;
  arguments.insert(arguments.end(), {result, rows, columns, stacks.left.columns});
  Definitions definitions;
  definitions.type("T", stacks.factor_dtype).type("Result", stacks.dtype).number("kSide", kSide);
  site.launch(definitions.before(kTiledProduct),
              {stacks.batch * parts_of(rows, kSide) * parts_of(columns, kSide), kSide * kSide}, arguments);
}

void lower_matmul(Site& site) {
  const bool keeps_type = site.dtype(0) == site.node().results[0].dtype;
  if (keeps_type && (multiply_by_terms(site) || multiply_if_small(site) || multiply_with_epilogue(site))) return;
  lower_with_epilogue(
      site, [&](const Epilogue& epilogue) { return multiply_by_cublas(site, stacks_of(site), epilogue); },
      [&] { multiply_by_tiles(site, stacks_of(site), site.result()); });
}

}  // namespace cotan::cuda

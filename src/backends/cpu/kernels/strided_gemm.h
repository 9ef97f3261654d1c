// Batched matrix products in f64 or in integers, on several threads, of operands that are read where they lie.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/kernels/f64_blocking.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/wrapping_product.h"

namespace cotan::cpu {

class StridedGemm {
 public:
  /// `product` is one matrix, and is repeated along the axes of `batch`, outermost first. With none of those, making a
  /// plan allocates nothing. Integers wrap.
  StridedGemm(DType dtype, const StridedProduct& product, const std::vector<BatchAxis>& batch, int threads);

  size_t scratch_bytes() const;
  /// A bound on that for every shape.
  static size_t most_scratch_bytes(int threads);

  /// C = A B. Of the epilogue it takes only the callback, for which C must be dense.
  void run(const void* a, const void* b, void* c, const Epilogue& epilogue, void* scratch) const;
  /// For f64 only.
  void run(const F64Operands& operands, const Epilogue& epilogue, void* scratch) const;

 private:
  /// The sizes of the cells that each matrix is cut into. Those at the far ends may be smaller.
  struct Cell {
    int64_t rows, columns, depth;
  };
  /// `split` numbers the cells along the depth.
  using PartProduct = FunctionRef<void(const StridedProduct& part, int64_t split, int worker)>;

  void take_batch(const std::vector<BatchAxis>& batch);
  void share_among_threads();
  void shorten_cells();
  StridedProduct largest_part(const Cell& cell) const;
  double cycles_of(const Cell& cell) const;

  int64_t splits() const { return ceil_div(product_.depth, cell_.depth); }
  int64_t partial_doubles() const;
  MatrixPlaces partial_places() const;
  void for_each_part(const Epilogue& epilogue, PartProduct multiply) const;
  void add_partials(const double* partials, double* c) const;

  StridedProduct product_;        // with the innermost axis of the batch
  std::vector<BatchAxis> outer_;  // the other axes, innermost first
  int64_t matrices_ = 1;          // along all of them
  int workers_;
  Cell cell_;
  double cell_cycles_ = 0;
  // One of the two.
  WrappingProduct wrapping_ = nullptr;
  std::optional<F64Blocking> blocking_;
};

}  // namespace cotan::cpu

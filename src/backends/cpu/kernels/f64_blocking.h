// An f64 product on one thread: which microkernel takes it, which way round, and in what blocks.
#pragma once

#include "backends/cpu/kernels/f64_microkernel.h"

namespace cotan::cpu {

/// Making one allocates nothing, and is quick enough to do for each call.
class F64Blocking {
 public:
  /// It serves all products that have the strides of this one, and no larger sizes.
  explicit F64Blocking(const StridedProduct& largest);

  /// An estimate for the largest product.
  double cycles() const { return cycles_; }
  /// Whole cache lines, and never more than `most_scratch_doubles`.
  int64_t scratch_doubles() const { return panel_doubles_ + strip_doubles_; }
  static int64_t most_scratch_doubles();

  void run(const StridedProduct& product, F64Operands operands, double* scratch) const;

 private:
  enum class Method : uint8_t { Tiles, Dots, Across };

  F64Blocking(const StridedProduct& product, Method method, bool transposes);
  void plan_tiles(const StridedProduct& product);
  void plan_dots(const StridedProduct& product);
  void plan_across(const StridedProduct& product);

  StridedProduct oriented(const StridedProduct& product) const;
  void run_block(StridedProduct& block, F64Operands operands, double* scratch) const;

  const F64Microkernels* kernels_;
  Method method_;
  bool transposes_;
  int64_t matrix_block_ = 1, column_block_ = 1, depth_block_ = 1;
  // Scratch memory has the copy of a block of B, and then that of a group of rows of A. 0 reads it where it lies.
  int64_t panel_doubles_ = 0, strip_doubles_ = 0;
  double cycles_ = 0;
};

}  // namespace cotan::cpu

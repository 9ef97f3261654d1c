// Matrix products by cuBLASLt.
#pragma once

#include "backends/cuda/epilogue.h"

namespace cotan::cuda {

/// Why there is no cuBLASLt for this card, such as "was not found".
std::optional<std::string> cublas_problem(const CardFacts& card);
/// Such as "13.1".
std::string cublas_version();

/// A stack of matrices in which either the rows or the columns are dense.
struct Matrices {
  int64_t rows, columns;
  bool is_transposed;  ///< Whether it is the columns.
  int64_t line_stride, batch_stride;
};
/// Nothing if the view is no such stack.
std::optional<Matrices> as_matrices(const View& view);

/// A product of two such stacks, whose result is dense.
struct StackProduct {
  Argument left_memory, right_memory;
  Matrices left, right;
  int64_t batch;
  DType factor_dtype, dtype;
};

/// Adds it to the site, or gives false if the library is missing or declines.
bool multiply_by_cublas(Site& site, const StackProduct& stacks, const Epilogue& epilogue);
/// Adds it as a plain kernel, which takes any.
void multiply_by_tiles(Site& site, const StackProduct& stacks, const Argument& result);

}  // namespace cotan::cuda

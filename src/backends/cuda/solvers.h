// The routines of cuSOLVER and cuBLAS that factor and solve. Their matrices are dense and column-major, unless a
// routine says otherwise, and results take the place of operands.
#pragma once

#include "backends/cuda/site.h"
#include "ops/linear_algebra.h"

namespace cotan::cuda {

/// Why this card lacks the library, such as "was not found". The first call loads it.
std::optional<std::string> cusolver_problem(const CardFacts& card);
std::optional<std::string> cublas_solvers_problem(const CardFacts& card);

/// Matrices that lie one after another.
struct Stack {
  int64_t count;
  int rows, columns;
  DType dtype;
  bool wants_vectors = true;  ///< Of `Eigh` and `Svd`.

  size_t matrix_bytes() const { return size_of(dtype) * rows * columns; }
  /// For one call of a batched routine. Some put the batch on an axis of the grid that ends at 65,535.
  int batch() const { return static_cast<int>(std::min<int64_t>(count, 1 << 15)); }
};

/// Each argument has a share for each matrix. `run` gets those of the next `count` matrices, and then its workspace.
struct StackRoutine {
  int most_matrices = 1;
  size_t tables = 0;  ///< So many of the first arguments come as tables of their shares' addresses.
  size_t workspace_bytes = 0;
  bool is_capturable = false;
  std::function<void(Stream, int count, void* const*)> run;
};

// (a, pivots, status). Pivots are i32, and count from 1. A status is an i32, and is 0 for success.
StackRoutine single_lu(Card& card, const Stack& stack);
StackRoutine batched_lu(Card& card, const Stack& stack);

// (a, b), which are row-major. The stack is that of `b`.
StackRoutine single_triangular(Card& card, const Stack& stack, const TriangularAttributes& triangle);
StackRoutine batched_triangular(Card& card, const Stack& stack, const TriangularAttributes& triangle);

// (a, status). The lower triangle is read and written.
StackRoutine single_cholesky(Card& card, const Stack& stack);
StackRoutine batched_cholesky(Card& card, const Stack& stack);

// (a, weights, status). The first leaves R above the vectors of its reflections, and the second turns those into Q.
StackRoutine single_qr(Card& card, const Stack& stack);
StackRoutine single_q(Card& card, const Stack& stack);

/// Beyond this, Jacobi's method has several times the error of the other, and is not much faster.
inline constexpr int kMostJacobiEighRows = 16;
/// The library's limit. These matrices must be square.
inline constexpr int kMostJacobiSvdRows = 32;

// (a, values, status)
StackRoutine jacobi_eigh(Card& card, const Stack& stack);
StackRoutine divided_eigh(Card& card, const Stack& stack);

// (a, s, u, v, status, is_turned). The last is an i32, which they leave alone unless `v` was given its transpose.
StackRoutine jacobi_svd(Card& card, const Stack& stack);
StackRoutine single_svd(Card& card, const Stack& stack);

/// A library's function for f32, and its twin for f64.
template <class Signature>
struct Twins {
  Signature *narrow, *wide;

  Signature* operator[](DType dtype) const { return dtype == DType::F64 ? wide : narrow; }
};

}  // namespace cotan::cuda

// The primitives of linear algebra on the host, one matrix at a time and in f64.
//
// This is their plain evaluation. The CPU calls it too: for small matrices, for the panels of large ones, and for the
// factorisations that it has no blocked form of.
#pragma once

#include <array>

#include "ops/linear_algebra.h"

namespace cotan {

/// The loops over columns in which `Qr`, `Eigh` and `Svd` spend their time. No two columns overlap.
struct ColumnLoops {
  double (*dot)(const double* x, const double* y, int64_t count);
  /// y += factor x.
  void (*add_scaled)(double factor, const double* x, double* y, int64_t count);
  /// (x, y) becomes (cos x + sin y, cos y - sin x).
  void (*rotate)(double cos, double sin, double* x, double* y, int64_t count);
};

/// One matrix's part of each operand and result of a node. Floats are f64, whatever the node says.
struct MatrixCall {
  int64_t rows, columns;  ///< Of the first operand.
  int64_t last_columns;   ///< Of the last operand, which for a solver is the right side.
  std::array<const void*, 4> operands{};
  std::array<void*, 3> results{};  ///< The vectors of `Eigh` and `Svd` may be null.
  double* work = nullptr;          ///< Of `work_elements`.

  template <class T = double>
  const T* operand(size_t index) const {
    return static_cast<const T*>(operands[index]);
  }
  template <class T = double>
  T* result(size_t index = 0) const {
    return static_cast<T*>(results[index]);
  }
};

int64_t work_elements(OpKind kind, int64_t rows, int64_t columns);

// None of these allocates.

void compute_lu(const MatrixCall& call);
void compute_cholesky(const MatrixCall& call);
void compute_qr(const MatrixCall& call, const ColumnLoops& loops);
void compute_eigh(const MatrixCall& call, const ColumnLoops& loops);
void compute_svd(const MatrixCall& call, const ColumnLoops& loops);
void compute_det(const MatrixCall& call, DetPart part);

/// `Lu` of a tall matrix that lies column by column, in place.
void factor_lu_panel(double* panel, int64_t rows, int64_t columns, int32_t* pivots);
/// Turns the upper triangle of a square block into the transpose of its `Cholesky`. False if a pivot is not positive.
bool factor_cholesky_block(double* block, int64_t size, int64_t row_stride);
/// Element [i, j] of `from` becomes element [j, i] of `to`.
void copy_transposed(const double* from, int64_t from_stride, int64_t rows, int64_t columns, double* to,
                     int64_t to_stride);
/// Moves the upper triangle of a dense square to its mirror image, and leaves zeros above the diagonal.
void move_triangle_down(double* square, int64_t size);
/// Exchanges the rows of a dense matrix as `Lu` did, or undoes that.
void exchange_rows(double* matrix, int64_t rows, int64_t columns, const int32_t* pivots, bool undoes);

/// The `evaluate_all` and the `evaluate` of these ops.
Tensors evaluate_matrices(const Node& node, const Tensors& operands);
Tensor evaluate_matrices_once(const Node& node, const Tensors& operands);

}  // namespace cotan

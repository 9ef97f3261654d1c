// The primitives of linear algebra: their operands, results and attributes.
//
//   Lu                (a [N, N]) -> factors [N, N], pivots i32 [N]
//   LuSolve           (a, factors, pivots, b [N, K]) -> x [N, K]; LuSolveAttributes
//   Det               (a, factors, pivots) -> []; DetAttributes
//   TriangularSolve   (a [N, N], b [N, K]) -> x [N, K]; TriangularAttributes
//   Cholesky          (a [N, N]) -> l [N, N]
//   Qr                (a [M, N]) -> q [M, N], r [N, N]
//   Eigh              (a [N, N]) -> values [N], vectors [N, N]
//   Svd               (a [M, N]) -> u [M, N], s [N], vh [N, N]
//
// All operands and results have the same further axes in front, and one float type, f32 or f64. M is at least N, and
// neither N nor K is 0. Matrices are row-major, like every tensor.
//
// `Lu` exchanges rows as LAPACK's getrf does, and has no derivative. Step k exchanged row k with row pivots[k], which
// counts from 0. `factors` has U, and below it L without its diagonal of ones. A zero pivot stays in U, and is no
// error. `LuSolve` and `Det` never read `a`: it is there to carry the derivative. Solvers divide by whatever is on the
// diagonal.
//
// `Cholesky` and `Eigh` are given symmetric matrices, and may read either triangle. `l` and `r` have zeros in their
// other triangle. If a pivot of `Cholesky` is not positive, or an iteration does not converge, all results of that
// matrix are NaN. Eigenvalues rise, with their vectors in columns. Singular values fall. A device may leave out vectors
// that nothing reads.
//
// The rest is done by the builders of cotan/linalg.h, from ordinary ops, and so is the same on every device:
// broadcasts, wide and empty matrices, square forms, the signs of vectors, and NaN for what is singular to working
// precision. They also see to it that `Qr`, `Eigh` and `Svd` get only finite numbers.
#pragma once

#include "ops/op.h"

namespace cotan {

struct LuSolveAttributes {
  bool transposed = false;  ///< Solves with the transpose of `a`.
};

struct TriangularAttributes {
  bool lower = false;  ///< The triangle of `a` that is read, before any transposing.
  bool transposed = false;
  bool unit_diagonal = false;  ///< The diagonal is taken to be ones, and not read.
};

/// `Sign` is -1, 0, 1 or NaN. `Logarithm` is that of the magnitude.
enum class DetPart { Whole, Sign, Logarithm };
struct DetAttributes {
  DetPart part = DetPart::Whole;
};

std::string describe(const LuSolveAttributes& solve);
std::string describe(const TriangularAttributes& triangle);
std::string describe(const DetAttributes& det);

constexpr bool is_linear_algebra(OpKind kind) { return kind >= OpKind::Lu && kind <= OpKind::Svd; }
/// For errors: the functions by which a user gets a node of this kind, such as "svd and lstsq".
std::string builders_of(OpKind kind);

}  // namespace cotan

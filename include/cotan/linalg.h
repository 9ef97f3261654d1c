// Linear algebra, named and ordered as in NumPy and JAX. Matrices are the last two axes, and the others broadcast.
//
// f16 and bf16 are computed in f32. Every derivative can be differentiated again. A matrix that is singular to working
// precision, or holds a NaN or an infinity, gives NaN, for itself alone in a batch. docs/science.md has the rules.
#pragma once

#include "cotan/ops.h"

namespace COTAN_PUBLIC cotan {

/// The x for which a x = b. `b` is a vector if it has one axis, and otherwise matrices.
Value solve(const Value& a, const Value& b);
Value inv(const Value& a);

struct TriangularOptions {
  bool trans = false;          ///< Solves with the transpose of `a`.
  bool lower = false;          ///< Which triangle of `a` is read.
  bool unit_diagonal = false;  ///< Takes the diagonal to be ones.
};
/// `b` holds vectors if it has one axis, or one fewer than `a`.
Value solve_triangular(const Value& a, const Value& b, TriangularOptions options = {});

Value det(const Value& a);

struct SignedLogarithm {
  Value sign, logabsdet;
};
/// A singular matrix gives 0 and minus infinity.
SignedLogarithm slogdet(const Value& a);

/// What is read of a symmetric matrix. `Both` takes the mean of the two triangles.
enum class Triangle { Both, Lower, Upper };

struct CholeskyOptions {
  bool upper = false;  ///< Gives the transpose.
  Triangle reads = Triangle::Both;
};
/// The lower triangle L for which a = L L^T, or NaN unless `a` is positive definite.
Value cholesky(const Value& a, CholeskyOptions options = {});

struct QrOptions {
  bool complete = false;  ///< Makes `q` square. Otherwise it has min(rows, columns) columns.
};
struct QrFactors {
  Value q, r;
};
/// No element of the diagonal of `r` is negative.
QrFactors qr(const Value& a, QrOptions options = {});

struct EighOptions {
  Triangle reads = Triangle::Both;
};
struct Eigensystem {
  Value eigenvalues;   ///< Rising.
  Value eigenvectors;  ///< In columns. The first of each one's largest elements is positive.
};
/// Of a symmetric matrix. Vectors that nothing reads are not computed.
Eigensystem eigh(const Value& a, EighOptions options = {});

struct SvdOptions {
  bool full_matrices = true;  ///< Makes `u` and `vh` square.
};
struct SvdFactors {
  Value u;   ///< Its first min(rows, columns) columns have their signs as eigenvectors do.
  Value s;   ///< Falling.
  Value vh;  ///< The right vectors, in rows.
};
/// a = u diag(s) vh. Vectors that nothing reads are not computed.
SvdFactors svd(const Value& a, SvdOptions options = {});

struct LstsqOptions {
  /// Singular values up to this share of the largest count as zero. By default, max(rows, columns) roundings.
  std::optional<double> rcond;
};
struct LeastSquares {
  Value solution;
  Value residuals;  ///< The sum of squares that is left, for each column of `b`.
  Value rank;       ///< i64.
  Value singular_values;
};
/// The shortest x that brings a x nearest to b. `b` is as for `solve`.
LeastSquares lstsq(const Value& a, const Value& b, LstsqOptions options = {});

}  // namespace cotan

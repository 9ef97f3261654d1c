// Adds the primitives that solve, with broadcasts, and tells when their results mean nothing.
#pragma once

#include "ops/linear_algebra.h"

namespace cotan {

/// Square matrices with their results of `Lu`.
struct LuFactors {
  Value a, factors, pivots;
};
LuFactors factor_lu(const Value& a);

// The leading axes of the matrices and of `b` broadcast, and any size may be 0. Right sides that share a matrix are
// solved together. Nothing is done about singular matrices.

Value lu_solve(const LuFactors& lu, const Value& b, LuSolveAttributes solve = {});
Value triangular_solve(const Value& a, const Value& b, TriangularAttributes triangle);

// These give a bool for each matrix, [..., 1, 1], and take a few passes over it.

/// Whether the matrix is finite, and further from a singular one than rounding could have moved it.
Value is_regular(const LuFactors& lu);
/// Whether the symmetric matrix, of which `lower` is the result of `Cholesky`, is positive definite in that same sense.
Value is_definite(const Value& a, const Value& lower);

}  // namespace cotan

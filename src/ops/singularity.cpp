// Tells a singular matrix from one that is only badly scaled.
//
// The last pivot of a singular matrix is seldom zero. It is rounding noise, of any size, so no test of the pivots will
// do. Instead the factors solve for a fixed right side, whose solution the matrix's weakest direction dominates, and
// the matrix is judged by how far its own elements cancel along that direction.
#include <cmath>

#include "ops/building.h"
#include "ops/matrices.h"
#include "ops/solvers.h"

namespace cotan {
namespace {

// What a solution leaves of an equation, times the equation's weight in the weakest direction. It is 1 or more for some
// equation of a singular matrix, since no solution exists.
constexpr double kMostMissed = 0.1;

/// A column of numbers from -1 to 1, which follow no pattern that the matrices' null vectors might share.
Value probe_for(const Value& a) {
  const Value place = a.graph().iota({a.shape()[-1], 1}, 0, a.dtype()) + 1;
  return sin(place * place);
}

/// The condition number, times epsilon, from which a matrix is singular. Random singular ones give over 2, and about
/// their size. The limit grows no further than that 2, since a large matrix may be singular in a small block.
double condition_limit(int64_t size) { return std::min(std::sqrt(static_cast<double>(size)) / 16, 2.0); }

/// For each row i of `a`, the sum over j of term(a[i, j], x[j]). `x` and the result are columns. This is no matmul,
/// which a precision policy may round.
template <class Term>
Value sum_of_terms(const Value& a, bool transposed, const Value& x, Term term) {
  constexpr int64_t kMostSpelledOut = 8;  // a reduction's cost for each matrix is then more than its arithmetic
  const int64_t size = a.shape()[-1];
  if (size == 0 || size > kMostSpelledOut || leading_axes(a.shape()).element_count() == 1)
    return transposed ? transpose(column_sums(term(a, x))) : row_sums(term(a, transpose(x)));
  Value total;
  for (int64_t j = 0; j < size; ++j) {
    const Value column = transposed ? transpose(slice(a, -2, {j, j + 1})) : slice(a, -1, {j, j + 1});
    total = add_optional(total, term(column, slice(x, -2, {j, j + 1})));
  }
  return total;
}

}  // namespace

Value is_regular(const LuFactors& lu) {
  const Value a = stop_gradient(lu.a), probe = probe_for(a);
  const LuFactors fixed{a, lu.factors, lu.pivots};
  const double epsilon = epsilon_of(a.dtype());
  const auto magnitude = [](const Value& element, const Value& /*x*/) { return abs(element); };

  const Value wanted = sum_of_terms(a, false, probe, magnitude) * probe, x = lu_solve(fixed, wanted);
  const Value missed = abs(sum_of_terms(a, false, x, std::multiplies()) - wanted);
  const Value weights = sum_of_terms(a, false, x, [](const Value& a, const Value& x) { return abs(a * x); });

  // One step of Hager's estimate of the inverse's norm, for the matrix whose terms in each row have a total size of 1.
  // That scaling undoes any that the rows and columns had.
  const Value shares = sum_of_terms(a, true, weights, [](const Value& a, const Value& w) { return abs(a / w); });
  const Value weakest = abs(lu_solve(fixed, sign(x) * shares, {.transposed = true}));
  const Value is_conditioned = weakest * weights * epsilon < condition_limit(a.shape()[-1]);
  // A matrix that is singular by the pattern of its zeros has no terms that cancel, but leaves an equation unsolved.
  const Value is_solved = weakest * missed < kMostMissed;

  // All that is blind to the scales of rows. Where columns differ by more than the precision, its noise can swamp the
  // small rows of a sparse matrix. This is blind to the scales of columns, and clears what is far from singular.
  const Value y = lu_solve(fixed, sum_of_terms(a, true, probe, magnitude) * probe, {.transposed = true});
  return all_in_matrix(is_conditioned & is_solved) | all_in_matrix(abs(y) < 1 / std::sqrt(epsilon));
}

Value is_definite(const Value& a, const Value& lower) {
  // A step of inverse iteration on the matrix with its diagonal scaled to ones. The Rayleigh quotient that it leaves,
  // |half|^2 / |x|^2, is never below that matrix's least eigenvalue.
  const Value factor = stop_gradient(lower), scales = sqrt(transpose(diagonal_of(stop_gradient(a))));
  const Value half = triangular_solve(factor, scales * probe_for(a), {.lower = true});
  const Value x = scales * triangular_solve(factor, half, {.lower = true, .transposed = true});
  constexpr double kLeastEigenvalue = 4;  // in epsilons: that of a semi-definite matrix mostly rounds to under 1
  return column_sums(half * half) > column_sums(x * x) * (kLeastEigenvalue * epsilon_of(a.dtype()));
}

}  // namespace cotan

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

// A solution that misses an equation by this share of the equation's terms was made from noise.
constexpr double kMostResidual = 1e-3;
// A matrix whose columns, once scaled alike, amplify rounding to less than this is regular beyond doubt.
constexpr double kHarmlessAmplification = 1e-3;

/// A column of numbers from -1 to 1, which follow no pattern that the matrices' null vectors might share.
Value probe_for(const Value& a) {
  const Value place = a.graph().iota({a.shape()[-1], 1}, 0, a.dtype()) + 1;
  return sin(place * place);
}

/// The condition number, times epsilon, from which a matrix is singular. Random singular ones give over 2, and about
/// their size. The limit grows no further than that 2, since a large matrix may be singular in a small block.
double condition_limit(int64_t size) { return std::min(std::sqrt(static_cast<double>(size)) / 16, 2.0); }

}  // namespace

Value is_regular(const LuFactors& lu) {
  const Value a = stop_gradient(lu.a), probe = probe_for(a);
  const LuFactors fixed{a, lu.factors, lu.pivots};
  const double epsilon = epsilon_of(a.dtype());

  const Value wanted = row_sums(abs(a)) * probe, x = lu_solve(fixed, wanted);
  const Value terms = a * transpose(x), weights = row_sums(abs(terms));
  // A matrix that is singular by the pattern of its zeros has no terms that cancel, but leaves an equation unsolved.
  const Value is_solved = abs(row_sums(terms) - wanted) <= weights * kMostResidual;

  // One step of Hager's estimate of the inverse's norm, for the matrix whose terms in each row have a total size of 1.
  // That scaling undoes any that the rows and columns had.
  const Value slopes = sign(x) * transpose(column_sums(abs(a) / weights));
  const Value condition = abs(lu_solve(fixed, slopes, {.transposed = true})) * weights;
  const Value is_conditioned = condition * epsilon < condition_limit(a.shape()[-1]);

  // The first solve is blind to the scales of rows. Where columns differ by more than the precision, its noise can
  // swamp the small rows of a sparse matrix. This one is blind to the scales of columns.
  const Value y = lu_solve(fixed, transpose(column_sums(abs(a))) * probe, {.transposed = true});
  return all_in_matrix(is_solved & is_conditioned) | all_in_matrix(abs(y) * epsilon < kHarmlessAmplification);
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

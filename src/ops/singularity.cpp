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
// The same, as a share of the equation's terms. The first test alone lets up to one such matrix in 500 through.
constexpr double kMostMissedShare = 0.03;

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

/// Columns, with an element for each unknown or equation.
struct Trial {
  Value x;
  Value missed;   ///< How far `x` is from solving the equation.
  Value weights;  ///< The total size of the equation's terms.
};

/// Solves for the probe, with each of its elements scaled by one of `sizes`.
Trial solve_probe(const LuFactors& lu, const Value& sizes) {
  const Value wanted = sizes * probe_for(lu.a), x = lu_solve(lu, wanted);
  return {.x = x,
          .missed = abs(sum_of_terms(lu.a, false, x, std::multiplies()) - wanted),
          .weights = sum_of_terms(lu.a, false, x, [](const Value& a, const Value& x) { return abs(a * x); })};
}

}  // namespace

Value is_regular(const LuFactors& lu) {
  const Value a = stop_gradient(lu.a);
  const LuFactors fixed{a, lu.factors, lu.pivots};
  const double epsilon = epsilon_of(a.dtype());

  // The rows' own sizes say little where the columns are scaled too, and the noise of large unknowns then swamps the
  // small ones. So a first trial only finds how large each row must be to stand out of that noise. A miss of a few
  // roundings must not count: a backward pass may compute `sizes` again, rounded otherwise, for the `x` that it kept.
  const auto magnitude = [](const Value& element, const Value& /*x*/) { return abs(element); };
  const Trial first = solve_probe(fixed, sum_of_terms(a, false, probe_for(a), magnitude));
  const Value largest = reduce_max(abs(first.x), {-2}, {.keep_dims = true});  // which keeps the second trial in range
  const Value sizes = maximum(first.weights / largest, first.missed / largest / std::pow(epsilon, 2.0 / 3));
  const auto [x, missed, weights] = solve_probe(fixed, sizes);

  // One step of Hager's estimate of the inverse's norm, for the matrix whose terms in each row have a total size of 1.
  // That scaling undoes any that the rows and columns had.
  const Value shares = sum_of_terms(a, true, weights, [](const Value& a, const Value& w) { return abs(a / w); });
  const Value weakest = abs(lu_solve(fixed, sign(x) * shares, {.transposed = true}));
  const Value is_conditioned = weakest * weights * epsilon < condition_limit(a.shape()[-1]);
  // A matrix that is singular by the pattern of its zeros has no terms that cancel, but leaves an equation unsolved.
  const Value is_solved = (weakest * missed < kMostMissed) & (missed < (weights + sizes) * kMostMissedShare);
  return all_in_matrix(is_conditioned & is_solved);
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

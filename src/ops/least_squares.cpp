// Least squares, by the singular values that are kept.
#include "cotan/linalg.h"
#include "ops/building.h"
#include "ops/matrices.h"
#include "ops/solvers.h"

namespace cotan {
namespace {

/// Multiplies by the pseudo-inverse of u diag(s) v^T + change, where `s` is a row, and `change` is zero but has a
/// derivative. Vectors that were dropped are zero, and their values 1.
///
/// The vectors' own derivatives are infinite where values repeat, though the pseudo-inverse is smooth there. So they
/// serve as fixed bases, in which a nearby matrix of the same rank is (u + left) core (v + right)^T. `left` and `right`
/// are orthogonal to the bases, and each of the three factors is easy to invert.
Value times_pseudo_inverse(const Value& u, const Value& s, const Value& v, const Value& change, const Value& b) {
  const Value pushed = matmul(change, v), inner = matmul(transpose(u), pushed), identity = identity_like(inner);
  const LuFactors core = factor_lu(identity * s + inner);
  const Value left_rows = lu_solve(core, transpose(pushed - matmul(u, inner)), {.transposed = true});
  const Value right_rows = lu_solve(core, matmul(transpose(u), change) - matmul(inner, transpose(v)));
  const auto divide_by_gram = [&](const Value& rows, const Value& x) {
    return lu_solve(factor_lu(identity + matmul(rows, transpose(rows))), x);
  };
  const Value projected = divide_by_gram(left_rows, matmul(transpose(u) + left_rows, b));
  return matmul(v + transpose(right_rows), divide_by_gram(right_rows, lu_solve(core, projected)));
}

}  // namespace

LeastSquares lstsq(const Value& a, const Value& b, LstsqOptions options) {
  const LinearSystem system(a, b, b.rank() == 1, "lstsq");
  const Value &matrices = system.matrices, &sides = system.sides;
  const double epsilon = epsilon_of(matrices.dtype());
  const double noise = epsilon * static_cast<double>(std::max(a.shape()[-2], a.shape()[-1]));
  const double asked = options.rcond.value_or(noise), rcond = asked < 0 ? epsilon : asked;
  Check("lstsq", a)(rcond >= 0, "rcond is {}", rcond);

  const SvdFactors whole = svd(matrices, {.full_matrices = false});
  const Value values = unsqueeze(whole.s, {-2}), largest = reduce_max(values, {-1}, {.keep_dims = true});
  const Value is_kept = values > largest * rcond;

  SvdFactors bases{stop_gradient(whole.u), stop_gradient(whole.s), stop_gradient(whole.vh)};
  Value change = matrices - stop_gradient(matrices);
  if (rcond > noise) {
    // Where more than noise is dropped, no matrix of that rank is near, and the vectors' own derivatives are needed.
    const Value is_near = all_in_matrix(is_kept | (values <= largest * noise));
    const SvdFactors moving = svd(where(is_near, stop_gradient(matrices), matrices), {.full_matrices = false});
    bases = {where(is_near, stop_gradient(moving.u), moving.u), moving.s,
             where(is_near, stop_gradient(moving.vh), moving.vh)};
    change = where(is_near, change, 0);
  }

  const Value kept = cast(is_kept, matrices.dtype());
  const Value x = times_pseudo_inverse(bases.u * kept, where(is_kept, unsqueeze(bases.s, {-2}), 1),
                                       transpose(bases.vh) * kept, change, sides);
  const Value missed = matmul(matrices, x) - sides;
  return {.solution = system.as_given(x),
          .residuals = cast(sum(missed * missed, {-2}), system.dtype),
          .rank = sum(cast(is_kept, DType::I64), {-2, -1}),
          .singular_values = cast(whole.s, system.dtype)};
}

}  // namespace cotan

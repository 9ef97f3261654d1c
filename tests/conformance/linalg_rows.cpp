// The conformance table's rows for linear algebra. Their twins are in tests/python/linalg_twins.py.
#include "conformance/rows.h"
#include "cotan/linalg.h"
#include "ops/matrices.h"

namespace cotan::conformance {
namespace {

Data small(const Shape& shape) { return between(shape, -0.5, 0.5); }

/// With 3, -5, 7 and so on added along the diagonal, or their sizes: well conditioned, and with values far apart.
Value spread(const Value& x, bool alternates = true) {
  const Value place = x.graph().iota({x.shape()[-1]}, 0, x.dtype());
  const Value sizes = place * 2 + 3;
  return x + identity_like(x) * (alternates ? sizes * (1 - fmod(place, 2) * 2) : sizes);
}

/// The same, with the rows in an order that needs pivoting.
Value shuffled(const Value& x) { return reverse(spread(x), {-2}); }

}  // namespace

Cases linalg_rows() {
  Cases rows{
      {"solve", {small({2, 1, 3, 3}), normal({3, 3, 2})}, [](X x) { return solve(shuffled(x[0]), x[1]); }},
      {"solve_vector", {small({5, 5}), normal({5})}, [](X x) { return solve(shuffled(x[0]), x[1]); }},
      {"solve_triangular",
       {small({2, 3, 3}), normal({2, 3, 2})},
       [](X x) {
         return joined({solve_triangular(spread(x[0]), x[1]),
                        solve_triangular(x[0], x[1], {.trans = true, .lower = true, .unit_diagonal = true})});
       }},
      {"inv", {small({2, 3, 3})}, [](X x) { return inv(shuffled(x[0])); }},
      {"det", {small({2, 4, 4})}, [](X x) { return det(shuffled(x[0]) * 0.25); }},
      {"slogdet",
       {small({2, 3, 3})},
       [](X x) {
         const auto [sign, logarithm] = slogdet(shuffled(x[0]));
         return joined({sign, logarithm});
       }},
      {"cholesky", {small({2, 3, 3})}, [](X x) { return cholesky(spread(x[0], false)); }},
      {"qr",
       {small({2, 5, 3})},
       [](X x) {
         const QrFactors tall = qr(spread(x[0])), wide = qr(transpose(spread(x[0])));
         return joined({tall.q, tall.r, wide.q, wide.r});
       }},
      {"eigh",
       {small({2, 3, 3})},
       [](X x) {
         const auto [values, vectors] = eigh(spread(x[0]));
         return joined({values, vectors});
       }},
      {"svd",
       {small({2, 3, 5})},
       [](X x) {
         const auto [u, s, vh] = svd(spread(x[0]), {.full_matrices = false});
         return joined({u, s, vh});
       }},
      {"lstsq",
       {small({5, 3}), normal({5, 2})},
       [](X x) {
         const LeastSquares fit = lstsq(spread(x[0]), x[1]);
         return joined({fit.solution, fit.residuals, fit.singular_values});
       }},
  };
  return composed(std::move(rows));
}

}  // namespace cotan::conformance

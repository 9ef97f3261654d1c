// Rows for the functions of cotan/numerics.h.
#include "conformance/rows.h"
#include "cotan/numerics.h"

namespace cotan::conformance {

Cases numerics_rows() {
  const auto knots = [](const Value& gaps) { return gaps + gaps.graph().iota(gaps.shape(), 0, gaps.dtype()); };
  return composed({
      {"asin_and_acos", {between({19}, -0.9, 0.9)}, [](X x) { return joined({asin(x[0]), acos(x[0])}); }},
      {"sinh_and_cosh", {normal({19})}, [](X x) { return joined({sinh(x[0]), cosh(x[0])}); }},
      {"inverse_hyperbolic",
       {normal({19}), between({19}, 1.2, 9), between({19}, -0.9, 0.9)},
       [](X x) { return asinh(x[0]) * acosh(x[1]) * atanh(x[2]); }},
      {"atan2", {normal({3, 7}), normal({7})}, [](X x) { return atan2(x[0], x[1]); }},
      {"lgamma", {between({19}, 0.1, 12), between({4}, -3.8, -3.2)}, [](X x) { return lgamma(concat(x)); }},
      {"logsumexp", {normal({3, 5, 7})}, [](X x) { return logsumexp(x[0], {0, 2}); }},
      {"logsumexp_weighted",
       {normal({3, 7}), positive({7})},
       [](X x) { return logsumexp(x[0], {-1}, {.b = x[1], .keep_dims = true}); }},
      {"einsum",
       {normal({2, 3, 5}), normal({1, 5, 5}), normal({5, 3})},
       [](X x) { return einsum("...ij,...jj,jk->k...i", x[0], x[1], x[2]); }},
      {"top_k", {normal({3, 7})}, [](X x) { return top_k(x[0] * x[0], 3).values; }},
      {"searchsorted",
       {between({3, 7}, -1, 8), between({7}, 0, 0.5)},
       [=](X x) { return searchsorted(knots(x[1]), x[0], {.side = SearchSide::Right}); }},
      {"interp",
       {between({3, 7}, -1, 6), between({5}, 0, 0.5), normal({5})},
       [=](X x) { return interp(x[0], knots(x[1]), x[2], {.left = 2}); }},
  });
}

}  // namespace cotan::conformance

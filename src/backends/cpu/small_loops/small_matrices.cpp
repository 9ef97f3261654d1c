// The textbook algorithms, with a `Value` for each element, and selections where they would exchange rows.
#include "backends/cpu/small_loops/small_matrices.h"

#include <cfloat>
#include <cmath>
#include <tuple>

#include "ops/building.h"
#include "ops/linear_algebra.h"
#include "ops/rewrite.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr int64_t kMostUnknowns = 6;  // the selections of an LU grow with the cube, and soon cost more than a call

/// Rows of elements, each of which keeps the leading axes, and two of size 1.
using Matrix = std::vector<Values>;

Values along(const Value& x, int64_t axis) { return split(x, Ints(x.shape()[axis], 1), axis); }

Matrix taken_apart(const Value& x) {
  Matrix rows;
  for (const Value& row : along(x, -2)) rows.push_back(along(row, -1));
  return rows;
}

Value put_together(const Matrix& x) {
  Values rows;
  for (const Values& row : x) rows.push_back(concat(row, -1));
  return concat(rows, -2);
}

Values pivots_in(const Value& pivots) { return along(unsqueeze(pivots, {-1}), -2); }

/// Exchanges row k with the one that `pivot` names, which is not above it.
void exchange(Matrix& x, size_t k, const Value& pivot) {
  for (size_t i = k + 1; i < x.size(); ++i) {
    const Value is_pivot = equal(pivot, i);
    for (size_t j = 0; j < x[k].size(); ++j)
      std::tie(x[k][j], x[i][j]) = std::pair(where(is_pivot, x[i][j], x[k][j]), where(is_pivot, x[k][j], x[i][j]));
  }
}

Values lu(Matrix a) {
  Values pivots;
  for (size_t k = 0; k < a.size(); ++k) {
    Values sizes;
    for (size_t i = k; i < a.size(); ++i) sizes.push_back(abs(a[i][k]));
    pivots.push_back(argmax(concat(sizes, -1), -1, {.keep_dims = true}) + k);
    exchange(a, k, pivots.back());
    const Value divisor = where(equal(a[k][k], 0), 1, a[k][k]);  // below a zero pivot there are only zeros
    for (size_t i = k + 1; i < a.size(); ++i) {
      a[i][k] = a[i][k] / divisor;
      for (size_t j = k + 1; j < a.size(); ++j) a[i][j] = a[i][j] - a[i][k] * a[k][j];
    }
  }
  return {put_together(a), cast(squeeze(concat(pivots, -2), {-1}), DType::I32)};
}

Matrix substitute(const Matrix& a, Matrix x, TriangularAttributes triangle) {
  const auto row_at = [&](size_t turn) { return triangle.lower != triangle.transposed ? turn : a.size() - 1 - turn; };
  for (size_t turn = 0; turn < a.size(); ++turn) {
    const size_t i = row_at(turn);
    for (size_t j = 0; j < x[i].size(); ++j) {
      for (size_t earlier = 0; earlier < turn; ++earlier) {
        const size_t k = row_at(earlier);
        x[i][j] = x[i][j] - (triangle.transposed ? a[k][i] : a[i][k]) * x[k][j];
      }
      if (!triangle.unit_diagonal) x[i][j] = x[i][j] / a[i][i];
    }
  }
  return x;
}

Matrix lu_solve(const Matrix& factors, const Values& pivots, Matrix x, bool transposed) {
  const TriangularAttributes l{.lower = true, .transposed = transposed, .unit_diagonal = true};
  const TriangularAttributes u{.transposed = transposed};
  if (transposed) {
    x = substitute(factors, substitute(factors, std::move(x), u), l);
    for (size_t k = x.size(); k-- > 0;) exchange(x, k, pivots[k]);
    return x;
  }
  for (size_t k = 0; k < x.size(); ++k) exchange(x, k, pivots[k]);
  return substitute(factors, substitute(factors, std::move(x), l), u);
}

/// A product that leaves the normal numbers on its way is found from the logarithm instead.
Value determinant(const Matrix& factors, const Values& pivots, DetPart part) {
  const double least = factors[0][0].dtype() == DType::F64 ? DBL_MIN : FLT_MIN;
  Value product = full_like(factors[0][0], 1), signs = product, logarithm = full_like(product, 0),
        is_normal = product > 0;
  for (size_t k = 0; k < factors.size(); ++k) {
    const Value pivot = where(equal(pivots[k], k), factors[k][k], -factors[k][k]);
    is_normal = is_normal & is_finite(product) & (abs(product) >= least);
    product = product * pivot;
    signs = signs * sign(pivot);
    logarithm = logarithm + log(abs(pivot));
  }
  if (part != DetPart::Whole) return squeeze(part == DetPart::Sign ? signs : logarithm, {-2, -1});
  return squeeze(where(is_normal, product, signs * exp(logarithm)), {-2, -1});
}

Value cholesky(Matrix a) {
  Value is_definite;
  for (size_t j = 0; j < a.size(); ++j) {
    for (size_t i = j; i < a.size(); ++i) {
      for (size_t k = 0; k < j; ++k) a[i][j] = a[i][j] - a[i][k] * a[j][k];
      if (i == j) is_definite = j == 0 ? a[j][j] > 0 : is_definite & (a[j][j] > 0);
      a[i][j] = i == j ? sqrt(a[j][j]) : a[i][j] / a[j][j];
      if (i > j) a[j][i] = full_like(a[j][j], 0);
    }
  }
  return where(is_definite, put_together(a), NAN);
}

Values spelled_out(const Application& op) {
  switch (op.node.kind) {
    case OpKind::Lu: return lu(taken_apart(op[0]));
    case OpKind::Cholesky: return {cholesky(taken_apart(op[0]))};
    case OpKind::Det: return {determinant(taken_apart(op[1]), pivots_in(op[2]), op.attributes<DetAttributes>().part)};
    case OpKind::LuSolve:
      return {put_together(lu_solve(taken_apart(op[1]), pivots_in(op[2]), taken_apart(op[3]),
                                    op.attributes<LuSolveAttributes>().transposed))};
    case OpKind::TriangularSolve:
      return {put_together(substitute(taken_apart(op[0]), taken_apart(op[1]), op.attributes<TriangularAttributes>()))};
    default: return {};
  }
}

}  // namespace

bool is_on_small_matrices(const Graph& graph, const Node& node) {
  using enum OpKind;
  constexpr OpKind kKinds[] = {Lu, LuSolve, Det, TriangularSolve, Cholesky};
  if (std::ranges::count(kKinds, node.kind) == 0) return false;
  const int64_t unknowns = graph.type(node.operands[0]).shape[-1];
  return unknowns <= kMostUnknowns && (node.kind == Det || node.results[0].shape[-1] <= kMostUnknowns * kMostUnknowns);
}

Graph with_small_matrices_spelled_out(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t /*index*/) { return spelled_out(op); });
}

}  // namespace cotan::cpu::small_loops

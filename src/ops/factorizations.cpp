// Cholesky's, the QR, the eigenvalue and the singular value decompositions.
#include "cotan/linalg.h"
#include "ops/family.h"
#include "ops/host_matrices.h"
#include "ops/matrices.h"
#include "ops/solvers.h"

namespace cotan {
namespace {

// Shape rules.

/// The types of [..., N] and of [..., N, N], for an `a` of N columns.
TensorType values_type(const TensorType& a) {
  const Shape square = a.shape.with(-2, a.shape[-1]);
  return {std::span(square.begin(), square.end() - 1), a.dtype};
}
TensorType square_type(const TensorType& a) { return {a.shape.with(-2, a.shape[-1]), a.dtype}; }

Types result_types(OpKind kind, const TensorType& a) {
  switch (kind) {
    case OpKind::Qr: return {a, square_type(a)};
    case OpKind::Eigh: return {values_type(a), a};
    case OpKind::Svd: return {a, values_type(a), square_type(a)};
    default: return {a};
  }
}

template <auto kCheckShape>
Types infer_factors(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  kCheckShape(operands[0], check);
  return result_types(node.kind, operands[0]);
}

// Derivatives. Each turns the operand's tangent into the basis of the factors, where the equations come apart. The
// values' tangents do not go through the gaps between values, and so are finite where those are zero.

Value cholesky_jvp(const Application& op, const Values& tangents) {
  const Value& lower = op.results[0];
  const auto divide = [&](const Value& x) { return triangular_solve(lower, x, {.lower = true}); };
  const Value turned = divide(transpose(divide(tangents[0]))), depth = depth_below_diagonal(lower);
  return matmul(lower, where(depth > 0, turned, where(equal(depth, 0), turned * 0.5, 0)));
}

Values qr_jvp(const Application& op, const Values& tangents) {
  const Value &q = op.results[0], &r = op.results[1];
  const Value divided = transpose(triangular_solve(r, transpose(tangents[0]), {.transposed = true}));
  // This is a skew matrix, by which q turns, plus an upper triangle, by which r grows.
  const Value turned = matmul(transpose(q), divided), depth = depth_below_diagonal(r);
  const Value upper = where(depth <= 0, turned, 0) + where(depth < 0, transpose(turned), 0);
  return {divided - matmul(q, upper), matmul(upper, r)};
}

/// x / divisors, but zero on the diagonal.
Value divide_off_diagonal(const Value& x, const Value& divisors) {
  const Value on_diagonal = equal(depth_below_diagonal(x), 0);
  return where(on_diagonal, 0, x) / where(on_diagonal, 1, divisors);
}

Values eigh_jvp(const Application& op, const Values& tangents) {
  const Value values = unsqueeze(op.results[0], {-2}), &vectors = op.results[1];
  const Value pushed = matmul(tangents[0], vectors);
  const Value turn = divide_off_diagonal(matmul(transpose(vectors), pushed), values - transpose(values));
  return {sum(vectors * pushed, {-2}), matmul(vectors, turn)};
}

Values svd_jvp(const Application& op, const Values& tangents) {
  const Value &u = op.results[0], s = unsqueeze(op.results[1], {-2}), &vh = op.results[2];
  const Value pushed = matmul(tangents[0], transpose(vh)), turned = matmul(transpose(u), pushed);
  // u and v turn together by the symmetric part of that, and against each other by the rest.
  const Value together = divide_off_diagonal(turned + transpose(turned), (s - transpose(s)) * 2);
  const Value apart = divide_off_diagonal(turned - transpose(turned), (s + transpose(s)) * 2);
  Value du = matmul(u, together + apart);
  if (u.shape()[-2] > u.shape()[-1]) du = du + (pushed - matmul(u, turned)) / s;
  return {du, sum(u * pushed, {-2}), matmul(transpose(together - apart), vh)};
}

// What the builders share.

Value symmetric(const Value& a, Triangle reads) {
  if (reads == Triangle::Both) return a * 0.5 + transpose(a) * 0.5;
  const Value depth = depth_below_diagonal(a);
  return where(reads == Triangle::Lower ? depth >= 0 : depth <= 0, a, transpose(a));
}

/// The results of `Qr`, `Eigh` or `Svd`, which are NaN for a matrix that is not finite. The op gets zeros instead.
Values factor(OpKind kind, const Value& a) {
  Values results;
  if (a.shape()[-1] == 0) {
    for (const TensorType& type : result_types(kind, a.type())) results.push_back(zeros(a.graph(), type));
    return results;
  }
  const Value finite = all_in_matrix(is_finite(a));
  for (const Value& result : emit_all(kind, {where(finite, nan_unless(finite, a), 0)}))
    results.push_back(nan_unless(result.rank() == a.rank() ? finite : squeeze(finite, {-1}), result));
  return results;
}

Value signs_of(const Value& is_negative, DType dtype) {
  return where(is_negative, is_negative.graph().full({}, -1, dtype), 1);
}

/// For each column, the sign of the first of its largest elements: [..., 1, N].
Value leading_signs(const Value& vectors) {
  constexpr double kTie = 0.999;          // equal elements are common, and each device would round them its own way
  const Value rows = transpose(vectors);  // along which all this is one kernel
  const Value sizes = abs(rows), is_largest = sizes >= reduce_max(sizes, {-1}, {.keep_dims = true}) * kTie;
  const Value earliness = rows.shape()[-1] - rows.graph().iota({rows.shape()[-1]}, 0, DType::I32);
  const auto first = [&](const Value& has_sign) {
    return reduce_max(where(is_largest & has_sign, earliness, 0), {-1}, {.keep_dims = true});
  };
  return transpose(signs_of(first(rows < 0) > first(rows > 0), vectors.dtype()));
}

QrFactors tall_qr(const Value& a) {
  const Values factors = factor(OpKind::Qr, a);
  const Value signs = signs_of(diagonal_of(factors[1]) < 0, a.dtype());
  return {factors[0] * signs, factors[1] * transpose(signs)};
}

/// Orthonormal columns, and after them those that make the matrices square and orthogonal. These are a smooth function
/// of the space that the first span, so they have derivatives, and do not depend on the device.
///
/// The columns are turned within their space into [R^T; C], where R is a triangle with no negative element on its
/// diagonal. So I + R is far from singular, and the new columns are [0; I] - [R^T + I; C] (I + R)^-1 C^T.
Value completed(const Value& columns) {
  const int64_t size = columns.shape()[-2], given = columns.shape()[-1];
  if (given == size) return columns;
  const auto [turn, triangle] = tall_qr(transpose(slice(columns, -2, {0, given})));
  const Value below = matmul(slice(columns, -2, {given}), turn);
  const Value shifted = triangle + identity_like(triangle), divided = triangular_solve(shifted, transpose(below), {});
  const Value upper = -matmul(transpose(shifted), divided), lower = matmul(below, divided);
  return concat({columns, concat({upper, identity_like(lower) - lower}, -2)}, -1);
}

}  // namespace

Ops factorization_ops() {
  const auto factorization = [](OpKind kind, std::string_view name, decltype(Op::infer) infer,
                                decltype(Op::jvp_all) jvp) {
    return Op{.kind = kind,
              .name = name,
              .infer = infer,
              .evaluate_all = evaluate_matrices,
              .jvp_all = jvp,
              .batch = batch_leading};
  };
  return {{.kind = OpKind::Cholesky,
           .name = "cholesky",
           .infer = infer_factors<check_square>,
           .evaluate = evaluate_matrices_once,
           .jvp = cholesky_jvp,
           .batch = batch_leading},
          factorization(OpKind::Qr, "qr", infer_factors<check_tall>, qr_jvp),
          factorization(OpKind::Eigh, "eigh", infer_factors<check_square>, eigh_jvp),
          factorization(OpKind::Svd, "svd", infer_factors<check_tall>, svd_jvp)};
}

Value cholesky(const Value& a, CholeskyOptions options) {
  const Value matrices = symmetric(as_square_matrices(a, Check("cholesky", a)), options.reads);
  if (a.shape()[-1] == 0) return a;
  const Value unchecked = emit(OpKind::Cholesky, {matrices});
  const Value lower = nan_unless(is_definite(matrices, unchecked), unchecked);
  return cast(options.upper ? transpose(lower) : lower, a.dtype());
}

QrFactors qr(const Value& a, QrOptions options) {
  const Value matrices = as_matrices(a, Check("qr", a));
  const int64_t rows = a.shape()[-2], columns = a.shape()[-1];
  QrFactors factors;
  if (rows < columns) {
    const Value square = nan_unless(all_in_matrix(is_finite(matrices)), slice(matrices, -1, {0, rows}));
    const auto [q, r] = tall_qr(square);
    factors = {q, concat({r, matmul(transpose(q), slice(matrices, -1, {rows}))}, -1)};
  } else {
    factors = tall_qr(matrices);
  }
  if (options.complete && rows > columns) {
    const Value padding = a.graph().full(a.shape().with(-2, rows - columns), 0, matrices.dtype());
    factors = {completed(factors.q), concat({factors.r, padding}, -2)};
  }
  return {cast(factors.q, a.dtype()), cast(factors.r, a.dtype())};
}

Eigensystem eigh(const Value& a, EighOptions options) {
  const Values factors = factor(OpKind::Eigh, symmetric(as_square_matrices(a, Check("eigh", a)), options.reads));
  return {cast(factors[0], a.dtype()), cast(factors[1] * leading_signs(factors[1]), a.dtype())};
}

SvdFactors svd(const Value& a, SvdOptions options) {
  const Value matrices = as_matrices(a, Check("svd", a));
  const bool is_wide = a.shape()[-2] < a.shape()[-1];
  const Values factors = factor(OpKind::Svd, is_wide ? transpose(matrices) : matrices);
  Value u = factors[0], v = transpose(factors[2]);
  if (is_wide) std::swap(u, v);
  const Value signs = leading_signs(u);
  const auto finished = [&](const Value& vectors) {
    return cast(options.full_matrices ? completed(vectors * signs) : vectors * signs, a.dtype());
  };
  return {finished(u), cast(factors[1], a.dtype()), transpose(finished(v))};
}

}  // namespace cotan

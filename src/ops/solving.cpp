// Solving linear systems, and determinants.
#include <cfloat>
#include <cmath>

#include "cotan/linalg.h"
#include "ops/family.h"
#include "ops/host_matrices.h"
#include "ops/matrices.h"
#include "ops/solvers.h"

namespace cotan {
namespace {

// Shape rules.

TensorType pivots_type(const TensorType& a) { return {std::span(a.shape.begin(), a.shape.end() - 1), DType::I32}; }

Types infer_lu(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check_square(operands[0], check);
  return {operands[0], pivots_type(operands[0])};
}

void check_factored(const Types& operands, const Check& check) {
  check_square(operands[0], check);
  check.has_type(operands[1], operands[0], "the factors");
  check.has_type(operands[2], pivots_type(operands[0]), "the pivots");
}

Types solution_type(const TensorType& a, const TensorType& b, const Check& check) {
  check(b.shape.rank() == a.shape.rank() && b.shape[-1] > 0, "{} is no right side for {}", b, a);
  check.has_type(b, {a.shape.with(-1, b.shape[-1]), a.dtype}, "the right side");
  return {b};
}

Types infer_lu_solve(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 4, check);
  check_factored(operands, check);
  return solution_type(operands[0], operands[3], check);
}

Types infer_triangular_solve(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  check_square(operands[0], check);
  return solution_type(operands[0], operands[1], check);
}

Types infer_det(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 3, check);
  check_factored(operands, check);
  return {{leading_axes(operands[0].shape), operands[0].dtype}};
}

// Broadcasting, which is also the solvers' batching rule.

/// Adds a solver's node. The axes of `b` along which the matrices repeat join its columns, and leave them afterwards.
Value emit_solver(OpKind kind, Values matrices, const Value& b, AttributesPtr attributes) {
  const Shape own = leading_axes(with_rank(matrices[0], b.rank()).shape());
  const Shape leading = broadcast_shapes(own, leading_axes(b.shape()), Check(op_of(kind).name, b));
  Value sides = broadcast_to(b, with_matrix(leading, b.shape()[-2], b.shape()[-1]));
  if (sides.shape().element_count() == 0) return sides;

  Ints order, shared, kept_sizes;
  for (int axis = 0; axis < leading.rank(); ++axis) (own[axis] == leading[axis] ? order : shared).push_back(axis);
  for (const int64_t axis : order) kept_sizes.push_back(own[axis]);
  order.push_back(leading.rank());
  order.insert(order.end(), shared.begin(), shared.end());
  order.push_back(leading.rank() + 1);

  const int64_t size = b.shape()[-2];
  const Shape square = with_matrix(kept_sizes, size, size);
  for (Value& operand : matrices)
    operand = reshape_to(operand, is_float(operand.dtype()) ? square : pivots_type({square}).shape);
  const Value moved = shared.empty() ? sides : transpose(sides, order);
  matrices.push_back(reshape_to(moved, square.with(-1, leading.element_count() / own.element_count() * b.shape()[-1])));
  const Value x = reshape_like(emit(kind, matrices, std::move(attributes)), moved);
  return shared.empty() ? x : transpose(x, inverse_order(order));
}

Values batch_solver(const Application& op, const Mapped& mapped, int64_t size) {
  if (std::ranges::find(mapped, true) != mapped.end() - 1) return batch_leading(op, mapped, size);
  return {
      emit_solver(op.node.kind, {op.operands.begin(), op.operands.end() - 1}, op.operands.back(), op.node.attributes)};
}

// Derivatives.

/// From a x = b follows a dx = db - da x, which is the same system.
Value solution_tangent(const Application& op, const Value& da, const Value& db, bool is_transposed) {
  const Value change = da ? matmul(is_transposed ? transpose(da) : da, -op.results[0]) : Value();
  Values operands = op.operands;
  operands.back() = add_optional(db, change);
  return operands.back() ? reapply(op, operands) : Value();
}

/// The triangle of `a` that a solver reads, with zeros elsewhere.
Value part_read(const Value& a, const TriangularAttributes& triangle) {
  const Value depth = triangle.lower ? depth_below_diagonal(a) : -depth_below_diagonal(a);
  return where(depth >= (triangle.unit_diagonal ? 1 : 0), a, 0);
}

Value lu_solve_jvp(const Application& op, const Values& tangents) {
  return solution_tangent(op, tangents[0], tangents[3], op.attributes<LuSolveAttributes>().transposed);
}

Value triangular_solve_jvp(const Application& op, const Values& tangents) {
  const auto& triangle = op.attributes<TriangularAttributes>();
  return solution_tangent(op, tangents[0] ? part_read(tangents[0], triangle) : Value(), tangents[1],
                          triangle.transposed);
}

template <class Solve>
Value transpose_solver(const Application& op, const Value& cotangent, size_t /*operand*/) {
  Solve solve = op.attributes<Solve>();
  solve.transposed = !solve.transposed;
  Values operands = op.operands;
  operands.back() = cotangent;
  return emit(op.node.kind, operands, make_attributes(solve));
}

Value det_part(const LuFactors& lu, DetPart part) {
  return emit(OpKind::Det, {lu.a, lu.factors, lu.pivots}, make_attributes(DetAttributes{part}));
}

Value inverse_transpose(const LuFactors& lu) { return lu_solve(lu, identity_like(lu.a), {.transposed = true}); }

/// The determinant times the inverse's transpose. That is accurate however small a pivot is, since the same pivot is
/// in both, so a zero one is replaced by one rounding of its column. The derivative of the product is not accurate
/// then, and is made NaN.
Value cofactors(const LuFactors& lu) {
  const double epsilon = epsilon_of(lu.a.dtype());
  const Value columns = column_sums(abs(stop_gradient(lu.a)));
  const Value scales = where(columns > 0, columns, row_sums(columns));
  const Value nudges = maximum(scales * epsilon, (lu.a.dtype() == DType::F64 ? DBL_MIN : FLT_MIN) / epsilon);
  const Value is_zero_pivot = equal(depth_below_diagonal(lu.a), 0) & equal(lu.factors, 0);
  const LuFactors nudged{nan_unless(is_regular(lu), lu.a), where(is_zero_pivot, nudges, lu.factors), lu.pivots};
  return unsqueeze(det_part(nudged, DetPart::Whole), {-2, -1}) * inverse_transpose(nudged);
}

Value det_jvp(const Application& op, const Values& tangents) {
  const DetPart part = op.attributes<DetAttributes>().part;
  if (!tangents[0] || part == DetPart::Sign) return {};
  const LuFactors lu{op[0], op[1], op[2]};
  return sum(tangents[0] * (part == DetPart::Whole ? cofactors(lu) : inverse_transpose(lu)), {-2, -1});
}

double solver_flops(const Node& node, const Types& operands) {
  const double triangles = node.kind == OpKind::LuSolve ? 2 : 1;
  return triangles * node.results[0].shape.element_count() * operands[0].shape[-1];
}

/// Solves for matrices `b`, with NaN where `a` is singular.
Value checked_solve(const Value& a, const Value& b) {
  const LuFactors lu = factor_lu(a);
  return nan_unless(is_regular(lu), lu_solve(lu, b));
}

}  // namespace

std::string describe(const LuSolveAttributes& solve) { return solve.transposed ? "transposed" : ""; }

std::string describe(const TriangularAttributes& triangle) {
  return fmt::format("{}{}{}", triangle.lower ? "lower" : "upper", triangle.transposed ? " transposed" : "",
                     triangle.unit_diagonal ? " unit_diagonal" : "");
}

std::string describe(const DetAttributes& det) {
  constexpr const char* kNames[] = {"", "sign", "logarithm"};
  return kNames[static_cast<size_t>(det.part)];
}

std::string builders_of(OpKind kind) {
  if (kind == OpKind::Lu || kind == OpKind::LuSolve || kind == OpKind::Det) return "solve, inv, det and slogdet";
  return kind == OpKind::Svd ? "svd and lstsq" : to_string(kind);
}

Ops solving_ops() {
  return {{.kind = OpKind::Lu,
           .name = "lu",
           .infer = infer_lu,
           .evaluate_all = evaluate_matrices,
           .jvp_all = [](const Application&, const Values&) { return Values(2); },
           .batch = batch_leading,
           .flops = [](const Node&, const Types& a) { return 2.0 / 3 * a[0].shape.element_count() * a[0].shape[-1]; }},
          {.kind = OpKind::LuSolve,
           .name = "lu_solve",
           .infer = infer_lu_solve,
           .evaluate = evaluate_matrices_once,
           .jvp = lu_solve_jvp,
           .transpose = transpose_solver<LuSolveAttributes>,
           .batch = batch_solver,
           .flops = solver_flops},
          {.kind = OpKind::Det,
           .name = "det",
           .infer = infer_det,
           .evaluate = evaluate_matrices_once,
           .jvp = det_jvp,
           .batch = batch_leading},
          {.kind = OpKind::TriangularSolve,
           .name = "solve_triangular",
           .infer = infer_triangular_solve,
           .evaluate = evaluate_matrices_once,
           .jvp = triangular_solve_jvp,
           .transpose = transpose_solver<TriangularAttributes>,
           .batch = batch_solver,
           .flops = solver_flops}};
}

LuFactors factor_lu(const Value& a) {
  if (a.shape()[-1] == 0) return {a};
  const Values results = emit_all(OpKind::Lu, {a});
  return {a, results[0], results[1]};
}

Value lu_solve(const LuFactors& lu, const Value& b, LuSolveAttributes solve) {
  return emit_solver(OpKind::LuSolve, {lu.a, lu.factors, lu.pivots}, b, make_attributes(solve));
}

Value triangular_solve(const Value& a, const Value& b, TriangularAttributes triangle) {
  return emit_solver(OpKind::TriangularSolve, {a}, b, make_attributes(triangle));
}

Value solve(const Value& a, const Value& b) {
  const LinearSystem system(a, b, b.rank() == 1, "solve");
  return system.as_given(checked_solve(as_square_matrices(system.matrices, Check("solve", a)), system.sides));
}

Value inv(const Value& a) {
  const Value matrices = as_square_matrices(a, Check("inv", a));
  return cast(checked_solve(matrices, identity_like(matrices)), a.dtype());
}

Value solve_triangular(const Value& a, const Value& b, TriangularOptions options) {
  const LinearSystem system(a, b, b.rank() == 1 || b.rank() == a.rank() - 1, "solve_triangular");
  const Value matrices = as_square_matrices(system.matrices, Check("solve_triangular", a));
  const TriangularAttributes triangle{options.lower, options.trans, options.unit_diagonal};
  Value is_sound = all_in_matrix(is_finite(part_read(matrices, triangle)));
  if (!options.unit_diagonal) is_sound = is_sound & all_in_matrix(not_equal(diagonal_of(matrices), 0));
  return system.as_given(nan_unless(is_sound, triangular_solve(matrices, system.sides, triangle)));
}

Value det(const Value& a) {
  const Value matrices = as_square_matrices(a, Check("det", a));
  if (a.shape()[-1] == 0) return a.graph().full(leading_axes(a.shape()), 1, a.dtype());
  const Value finite = squeeze(all_in_matrix(is_finite(matrices)), {-2, -1});
  return cast(nan_unless(finite, det_part(factor_lu(matrices), DetPart::Whole)), a.dtype());
}

SignedLogarithm slogdet(const Value& a) {
  const Value matrices = as_square_matrices(a, Check("slogdet", a));
  if (a.shape()[-1] == 0) return {det(a), full_like(det(a), 0)};
  LuFactors lu = factor_lu(matrices);
  const Value regular = is_regular(lu), finite = squeeze(all_in_matrix(is_finite(matrices)), {-2, -1});
  lu.a = nan_unless(regular, lu.a);  // for the gradient
  const auto part_or = [&](DetPart part, double if_singular) {
    return cast(nan_unless(finite, where(squeeze(regular, {-2, -1}), det_part(lu, part), if_singular)), a.dtype());
  };
  return {part_or(DetPart::Sign, 0), part_or(DetPart::Logarithm, -INFINITY)};
}

}  // namespace cotan

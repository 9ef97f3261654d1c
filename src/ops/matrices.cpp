// Small builders for values whose last two axes are matrices.
#include "ops/matrices.h"

#include <cfloat>
#include <cmath>

#include "ir/bare.h"
#include "ops/building.h"

namespace cotan {

Shape leading_axes(const Shape& shape) { return std::span(shape.begin(), shape.end() - 2); }

Shape with_matrix(const Shape& leading, int64_t rows, int64_t columns) {
  Ints sizes = leading.to_vector();
  sizes.insert(sizes.end(), {rows, columns});
  return sizes;
}

Value as_matrices(const Value& a, const Check& check) {
  check.is_float(a.type());
  check(a.rank() >= 2, "needs matrices, but was given {}", a.type());
  return widen(a);
}

Value as_square_matrices(const Value& a, const Check& check) {
  check(a.rank() >= 2 && a.shape()[-1] == a.shape()[-2], "needs square matrices, but was given {}", a.type());
  return as_matrices(a, check);
}

LinearSystem::LinearSystem(const Value& a, const Value& b, bool holds_vectors, std::string_view op)
    : holds_vectors_(holds_vectors) {
  const Check check(op, a);
  const Values alike = unified({a, b}, op);
  dtype = alike[0].dtype();
  matrices = as_matrices(alike[0], check);
  check(alike[1].dtype() == dtype, "types differ: {} and {}; cast one of them", a.type(), b.type());
  check(b.rank() > 0, "the right side is a scalar");
  sides = widen(holds_vectors ? unsqueeze(alike[1], {-1}) : alike[1]);
  check(sides.shape()[-2] == a.shape()[-2], "{} has {} rows, but the right side {}, taken as {}, has {}", a.shape(),
        a.shape()[-2], b.shape(), holds_vectors ? "vectors" : "matrices", sides.shape()[-2]);
  broadcast_shapes(leading_axes(a.shape()), leading_axes(sides.shape()), check);
}

Value LinearSystem::as_given(const Value& x) const { return cast(holds_vectors_ ? squeeze(x, {-1}) : x, dtype); }

void check_tall(const TensorType& a, const Check& check) {
  check(a.dtype == DType::F32 || a.dtype == DType::F64, "needs f32 or f64, but was given {}", a);
  check(a.shape.rank() >= 2 && a.shape[-2] >= a.shape[-1] && a.shape[-1] > 0, "needs tall matrices, but was given {}",
        a);
}

void check_square(const TensorType& a, const Check& check) {
  check_tall(a, check);
  check(a.shape[-2] == a.shape[-1], "needs square matrices, but was given {}", a);
}

double epsilon_of(DType dtype) {
  switch (dtype) {
    case DType::BF16: return 0x1p-7;
    case DType::F16: return 0x1p-10;
    case DType::F64: return DBL_EPSILON;
    default: return FLT_EPSILON;
  }
}

Value depth_below_diagonal(const Value& a) {
  const Shape matrix{a.shape()[-2], a.shape()[-1]};
  return a.graph().iota(matrix, 0, DType::I32) - a.graph().iota(matrix, 1, DType::I32);
}

Value identity_like(const Value& a) {
  return broadcast_to(cast(equal(depth_below_diagonal(a), 0), a.dtype()), a.shape());
}

Value diagonal_of(const Value& a) {
  const int64_t size = a.shape()[-1];
  return slice(reshape_to(a, with_matrix(leading_axes(a.shape()), 1, size * size)), -1, {.step = size + 1});
}

Value row_sums(const Value& a) { return sum(a, {-1}, {.keep_dims = true}); }

Value column_sums(const Value& a) { return sum(a, {-2}, {.keep_dims = true}); }

Value all_in_matrix(const Value& flags) { return reduce_min(flags, {-2, -1}, {.keep_dims = true}); }

Value nan_unless(const Value& condition, const Value& x) {
  // A choice between x and NaN would give x a gradient of zero.
  return x * where(condition, x.graph().full({}, 1, x.dtype()), NAN);
}

}  // namespace cotan

// Small builders for values whose last two axes are matrices.
#pragma once

#include "ops/op.h"

namespace cotan {

Shape leading_axes(const Shape& shape);
Shape with_matrix(const Shape& leading, int64_t rows, int64_t columns);

/// The operand of a builder of cotan/linalg.h, checked, and in f32 if it has 16 bits.
Value as_matrices(const Value& a, const Check& check);
Value as_square_matrices(const Value& a, const Check& check);

/// The two operands of such a builder, which get one type, and are then prepared in the same way.
class LinearSystem {
 public:
  LinearSystem(const Value& a, const Value& b, bool holds_vectors, std::string_view op);

  Value matrices;
  Value sides;  ///< Vectors have become columns.
  DType dtype;  ///< Of the results.

  /// A solution for `sides`, in the form and type that `b` had.
  Value as_given(const Value& x) const;

 private:
  bool holds_vectors_;
};

/// The shape rule that all primitives of linear algebra have for their first operand.
void check_tall(const TensorType& a, const Check& check);
void check_square(const TensorType& a, const Check& check);

/// The distance from 1 to the next number of a float type.
double epsilon_of(DType dtype);

/// For each place of the matrices: its row less its column, so 0 on the diagonal and positive below it.
Value depth_below_diagonal(const Value& a);
/// Matrices like `a`, with ones on the diagonal.
Value identity_like(const Value& a);
/// The diagonals of square matrices, as rows [..., 1, N].
Value diagonal_of(const Value& a);

/// These keep their axes: [..., M, 1] and [..., 1, N].
Value row_sums(const Value& a);
Value column_sums(const Value& a);
/// For each matrix of bools, whether all are true: [..., 1, 1].
Value all_in_matrix(const Value& flags);

/// `x` where the condition holds. Elsewhere it is NaN, and so are its derivatives.
Value nan_unless(const Value& condition, const Value& x);

}  // namespace cotan

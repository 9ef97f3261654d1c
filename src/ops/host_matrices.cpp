// The plain evaluation of linear algebra, but for the factorisations themselves, which are in host_factors.cpp.
#include "ops/host_matrices.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "ops/matrices.h"

namespace cotan {
namespace {

double dot(const double* x, const double* y, int64_t count) { return std::inner_product(x, x + count, y, 0.0); }

void add_scaled(double factor, const double* x, double* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] += factor * x[i];
}

void rotate(double cos, double sin, double* x, double* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = cos * y[i] - sin * std::exchange(x[i], cos * x[i] + sin * y[i]);
}

constexpr ColumnLoops kPlainLoops{dot, add_scaled, rotate};

/// Overwrites the right sides with the solutions.
void substitute(const double* a, int64_t size, const TriangularAttributes& triangle, double* x, int64_t sides) {
  const auto at = [&](int64_t i, int64_t j) { return triangle.transposed ? a[j * size + i] : a[i * size + j]; };
  const auto row_of = [&](int64_t step) { return triangle.lower != triangle.transposed ? step : size - 1 - step; };
  for (int64_t step = 0; step < size; ++step) {
    const int64_t row = row_of(step);
    for (int64_t earlier = 0; earlier < step; ++earlier) {
      const int64_t known = row_of(earlier);
      for (int64_t side = 0; side < sides; ++side) x[row * sides + side] -= at(row, known) * x[known * sides + side];
    }
    for (int64_t side = 0; side < sides && !triangle.unit_diagonal; ++side) x[row * sides + side] /= at(row, row);
  }
}

void compute_triangular_solve(const MatrixCall& call, const TriangularAttributes& triangle) {
  std::copy_n(call.operand(1), call.rows * call.last_columns, call.result());
  substitute(call.operand(0), call.rows, triangle, call.result(), call.last_columns);
}

void compute_lu_solve(const MatrixCall& call, bool transposed) {
  const int64_t size = call.rows, sides = call.last_columns;
  double* const x = call.result();
  std::copy_n(call.operand(3), size * sides, x);
  if (!transposed) exchange_rows(x, size, sides, call.operand<int32_t>(2), false);
  for (const bool lower : {!transposed, transposed})
    substitute(call.operand(1), size, {.lower = lower, .transposed = transposed, .unit_diagonal = lower}, x, sides);
  if (transposed) exchange_rows(x, size, sides, call.operand<int32_t>(2), true);
}

void compute(const Node& node, const MatrixCall& call) {
  switch (node.kind) {
    case OpKind::Lu: return compute_lu(call);
    case OpKind::LuSolve: return compute_lu_solve(call, attributes<LuSolveAttributes>(node).transposed);
    case OpKind::Det: return compute_det(call, attributes<DetAttributes>(node).part);
    case OpKind::TriangularSolve: return compute_triangular_solve(call, attributes<TriangularAttributes>(node));
    case OpKind::Cholesky: return compute_cholesky(call);
    case OpKind::Qr: return compute_qr(call, kPlainLoops);
    case OpKind::Eigh: return compute_eigh(call, kPlainLoops);
    default: return compute_svd(call, kPlainLoops);
  }
}

DType computed_type(DType dtype) { return is_float(dtype) ? DType::F64 : dtype; }

}  // namespace

void compute_lu(const MatrixCall& call) {
  const int64_t size = call.rows;
  copy_transposed(call.operand(0), size, size, size, call.work, size);
  factor_lu_panel(call.work, size, size, call.result<int32_t>(1));
  copy_transposed(call.work, size, size, size, call.result(0), size);
}

void compute_cholesky(const MatrixCall& call) {
  const int64_t size = call.rows;
  std::copy_n(call.operand(0), size * size, call.result());
  if (factor_cholesky_block(call.result(), size, size)) return move_triangle_down(call.result(), size);
  std::fill_n(call.result(), size * size, NAN);
}

void compute_det(const MatrixCall& call, DetPart part) {
  // The exponent is kept apart, so that nothing overflows on the way to a product that fits.
  constexpr int64_t kBeyondAnyExponent = 1 << 12;
  double fraction = 1;
  int64_t exponent = 0;
  for (int64_t row = 0; row < call.rows; ++row) {
    int of_pivot = 0, of_product = 0;
    fraction = std::frexp(fraction * std::frexp(call.operand(1)[row * (call.rows + 1)], &of_pivot), &of_product);
    exponent += of_pivot + of_product;
    if (call.operand<int32_t>(2)[row] != row) fraction = -fraction;
  }
  double& result = *call.result();
  if (fraction == 0) {
    result = part == DetPart::Logarithm ? -INFINITY : 0;
  } else if (part == DetPart::Whole) {
    result = std::ldexp(fraction, static_cast<int>(std::clamp(exponent, -kBeyondAnyExponent, kBeyondAnyExponent)));
  } else if (part == DetPart::Sign) {
    result = fraction / std::abs(fraction);
  } else {
    result = std::log(2 * std::abs(fraction)) + static_cast<double>(exponent - 1) * std::numbers::ln2;
  }
}

void copy_transposed(const double* from, int64_t from_stride, int64_t rows, int64_t columns, double* to,
                     int64_t to_stride) {
  constexpr int64_t kBand = 8;  // rows that are read together, and fill a cache line of each row that is written
  for (int64_t first = 0; first < rows; first += kBand) {
    const int64_t end = std::min(first + kBand, rows);
    for (int64_t column = 0; column < columns; ++column)
      for (int64_t row = first; row < end; ++row) to[column * to_stride + row] = from[row * from_stride + column];
  }
}

void move_triangle_down(double* square, int64_t size) {
  constexpr int64_t kBand = 8;  // as above
  for (int64_t first = 0; first < size; first += kBand) {
    for (int64_t column = first + 1; column < size; ++column) {
      for (int64_t row = first; row < std::min(first + kBand, column); ++row)
        square[column * size + row] = std::exchange(square[row * size + column], 0);
    }
  }
}

void exchange_rows(double* matrix, int64_t rows, int64_t columns, const int32_t* pivots, bool undoes) {
  for (int64_t step = 0; step < rows; ++step) {
    const int64_t row = undoes ? rows - 1 - step : step;
    double *const one = matrix + row * columns, *const other = matrix + pivots[row] * columns;
    for (int64_t column = 0; column < columns; ++column) std::swap(one[column], other[column]);
  }
}

Tensors evaluate_matrices(const Node& node, const Tensors& operands) {
  const Shape& shape = operands[0].shape();
  Tensors wide, results;
  for (const Tensor& operand : operands) wide.push_back(operand.cast(computed_type(operand.dtype())));
  for (const TensorType& type : node.results) results.push_back(Tensor::empty(type.shape, computed_type(type.dtype)));
  std::vector<double> work(work_elements(node.kind, shape[-2], shape[-1]));

  const int64_t count = leading_axes(shape).element_count();
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    MatrixCall call{shape[-2], shape[-1], operands.back().shape()[-1], {}, {}, work.data()};
    const auto offset_in = [&](const Tensor& tensor) { return tensor.byte_count() / count * matrix; };
    for (size_t i = 0; i < wide.size(); ++i)
      call.operands[i] = static_cast<const char*>(wide[i].raw()) + offset_in(wide[i]);
    for (size_t i = 0; i < results.size(); ++i)
      call.results[i] = static_cast<char*>(results[i].mutable_raw()) + offset_in(results[i]);
    compute(node, call);
  }
  for (size_t i = 0; i < results.size(); ++i) results[i] = results[i].cast(node.results[i].dtype);
  return results;
}

Tensor evaluate_matrices_once(const Node& node, const Tensors& operands) {
  return evaluate_matrices(node, operands)[0];
}

}  // namespace cotan

// The factorisations of one matrix, from Eigen. No other file includes it, since it is slow to compile.
//
// Eigen's solver classes allocate, so this calls the routines behind them, on the caller's memory. It is all laid out
// column by column. Those routines are no public interface: Eigen 3.4 and 5.0 have them alike. Of Eigen's two SVDs, one
// takes seconds for a few hundred columns and the other has faults on deficient ranks, so the SVD is Golub and Kahan's,
// made of Eigen's reflections and rotations.
#define EIGEN_MPL2_ONLY
#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <Eigen/LU>
#include <cfloat>
#include <cmath>
#include <utility>

#include "ops/host_matrices.h"

namespace cotan {
namespace {

using Eigen::Index;
using Vector = Eigen::Map<Eigen::VectorXd>;
using Matrix = Eigen::Map<Eigen::MatrixXd>;

/// Hands out the work memory, piece by piece.
class Work {
 public:
  explicit Work(double* memory) : next_(memory) {}
  Vector vector(Index size) { return {std::exchange(next_, next_ + size), size}; }
  Matrix matrix(Index rows, Index columns) { return {std::exchange(next_, next_ + rows * columns), rows, columns}; }

 private:
  double* next_;
};

/// A column from some row on.
Vector tail_of(Matrix& matrix, Index row, Index column) {
  return {matrix.data() + column * matrix.rows() + row, matrix.rows() - row};
}

/// Copies the operand, divided by a power of two that keeps the squares of its elements in range, and gives that.
double load_scaled(const MatrixCall& call, Matrix& a) {
  copy_transposed(call.operand(0), a.cols(), a.rows(), a.cols(), a.data(), a.rows());
  const double scale = std::ldexp(1.0, std::ilogb(std::max(a.cwiseAbs().maxCoeff(), DBL_MIN)));
  a *= 1 / scale;
  return scale;
}

void store(const Matrix& matrix, double* rows) {
  copy_transposed(matrix.data(), matrix.rows(), matrix.cols(), matrix.rows(), rows, matrix.cols());
}

void fill_with_nan(double* result, Index count) {
  if (result) std::fill_n(result, count, NAN);
}

/// I - weight v v^T, which acts on the last rows of a column. The first element of v is 1.
struct Reflection {
  Vector v;
  double weight;

  void apply(Matrix& target, Index first_column, const ColumnLoops& loops) const {
    for (Index column = first_column; column < target.cols(); ++column) {
      double* const x = &target(target.rows() - v.size(), column);
      loops.add_scaled(-weight * loops.dot(v.data(), x, v.size()), v.data(), x, v.size());
    }
  }
};

/// The reflection that leaves of `x` only a first element, `left`. It takes the place of `x`.
Reflection reflection_of(Vector x, double& left) {
  double weight = 0;
  x.makeHouseholderInPlace(weight, left);
  x[0] = 1;
  return {x, weight};
}

/// Makes `basis` the first columns of the product of the reflections whose vectors start `depth` below the diagonal of
/// `vectors`.
void multiply_reflections(Matrix& vectors, const Vector& weights, Index depth, Matrix& basis,
                          const ColumnLoops& loops) {
  basis.setIdentity();
  for (Index step = weights.size(); step-- > 0;)
    Reflection{tail_of(vectors, step + depth, step), weights[step]}.apply(basis, step + depth, loops);
}

/// Turns an upper bidiagonal matrix into its singular values, and the columns of `u` and `v` along with it. Those may
/// have no rows.
class BidiagonalSweeps {
 public:
  BidiagonalSweeps(Vector& diagonal, Vector& above, Matrix& u, Matrix& v, const ColumnLoops& loops)
      : d_(diagonal), e_(above), u_(u), v_(v), loops_(loops) {}

  /// False if it does not converge.
  bool run() {
    constexpr Index kMostSweeps = 30;  // for each value, which usually takes two
    Index sweeps = 0;
    for (Index last = d_.size() - 1; last > 0;) {
      Index first = last;
      while (first > 0 && e_[first - 1] != 0) --first;
      if (first == last) {
        --last;
        continue;
      }
      double size = std::abs(d_[last]);
      for (Index k = first; k < last; ++k) size = std::max({size, std::abs(d_[k]), std::abs(e_[k])});
      if (split(first, last, size * DBL_EPSILON)) continue;
      if (++sweeps > kMostSweeps * d_.size()) return false;
      sweep(first, last, size);
    }
    order();
    return true;
  }

 private:
  struct Rotation {
    double cos, sin, length;
  };

  /// The rotation that takes (x, y) to (length, 0). Columns i and j of `vectors` are turned by it.
  Rotation rotate(double x, double y, Matrix& vectors, Index i, Index j) const {
    Eigen::JacobiRotation<double> rotation;
    double length = 0;
    rotation.makeGivens(x, y, &length);
    if (vectors.rows() > 0) loops_.rotate(rotation.c(), -rotation.s(), &vectors(0, i), &vectors(0, j), vectors.rows());
    return {rotation.c(), -rotation.s(), length};
  }

  /// Cuts the block in two at an element that is negligible, if it has one.
  bool split(Index first, Index last, double negligible) {
    for (Index k = last; k-- > first;) {
      if (std::abs(e_[k]) > negligible) continue;
      e_[k] = 0;
      return true;
    }
    for (Index k = last; k >= first; --k) {
      if (std::abs(d_[k]) > negligible) continue;
      d_[k] = 0;
      k == last ? clear_column(first, last) : clear_row(k, last);
      return true;
    }
    return false;
  }

  /// Chases the element beside a zero of the diagonal along its row, and out of the block.
  void clear_row(Index row, Index last) {
    double stray = std::exchange(e_[row], 0);
    for (Index k = row + 1; k <= last; ++k) {
      const auto [cos, sin, length] = rotate(d_[k], stray, u_, k, row);
      d_[k] = length;
      if (k < last) stray = -sin * std::exchange(e_[k], cos * e_[k]);
    }
  }

  /// The same, up the last column.
  void clear_column(Index first, Index last) {
    double stray = std::exchange(e_[last - 1], 0);
    for (Index k = last; k-- > first;) {
      const auto [cos, sin, length] = rotate(d_[k], stray, v_, k, last);
      d_[k] = length;
      if (k > first) stray = -sin * std::exchange(e_[k - 1], cos * e_[k - 1]);
    }
  }

  /// Wilkinson's: that eigenvalue of the last 2 x 2 of B^T B which is nearer to its corner. B is in units of `size`.
  double shift(Index first, Index last, double size) const {
    const double upper = d_[last - 1] / size, beside = e_[last - 1] / size, lower = d_[last] / size;
    const double over = last - 1 > first ? e_[last - 2] / size : 0;
    const double corner = lower * lower + beside * beside, coupling = upper * beside;
    const double half_gap = (upper * upper + over * over - corner) / 2, square = coupling * coupling;
    return corner - square / (half_gap + std::copysign(std::sqrt(half_gap * half_gap + square), half_gap));
  }

  /// A step of the QR algorithm on B^T B, done on B: the shift makes a bulge, which is chased down the diagonal.
  void sweep(Index first, Index last, double size) {
    const double corner = d_[first] / size;
    double kept = corner * corner - shift(first, last, size), bulge = corner * (e_[first] / size);
    for (Index k = first; k < last; ++k) {
      const Rotation right = rotate(kept, bulge, v_, k, k + 1);
      if (k > first) e_[k - 1] = right.length;
      const double beside = right.cos * e_[k] - right.sin * d_[k], next = right.cos * d_[k + 1];
      const Rotation left = rotate(right.cos * d_[k] + right.sin * e_[k], right.sin * d_[k + 1], u_, k, k + 1);
      d_[k] = left.length;
      d_[k + 1] = left.cos * next - left.sin * beside;
      kept = left.cos * beside + left.sin * next;
      if (k + 1 < last) bulge = left.sin * std::exchange(e_[k + 1], left.cos * e_[k + 1]);
    }
    e_[last - 1] = kept;
  }

  void order() {
    for (Index k = 0; k < d_.size(); ++k) {
      if (d_[k] < 0) tail_of(v_, 0, k) *= -1;
      d_[k] = std::abs(d_[k]);
    }
    for (Index k = 0; k < d_.size(); ++k) {
      const Index largest = std::max_element(d_.data() + k, d_.data() + d_.size()) - d_.data();
      if (largest == k) continue;
      std::swap(d_[k], d_[largest]);
      for (Matrix* vectors : {&u_, &v_}) tail_of(*vectors, 0, k).swap(tail_of(*vectors, 0, largest));
    }
  }

  Vector &d_, &e_;
  Matrix &u_, &v_;
  const ColumnLoops& loops_;
};

/// Reflects the rows of `a` below `row`, across its last columns. `sums` has room for a column.
void reflect_rows(const Reflection& reflection, Matrix& a, Index row, double* sums, const ColumnLoops& loops) {
  const Index first = a.cols() - reflection.v.size(), count = a.rows() - row - 1;
  std::fill_n(sums, count, 0);
  for (Index k = first; k < a.cols(); ++k) loops.add_scaled(reflection.v[k - first], &a(row + 1, k), sums, count);
  for (Index k = first; k < a.cols(); ++k)
    loops.add_scaled(-reflection.weight * reflection.v[k - first], sums, &a(row + 1, k), count);
}

}  // namespace

int64_t work_elements(OpKind kind, int64_t rows, int64_t columns) {
  const int64_t whole = rows * columns;
  switch (kind) {
    case OpKind::Lu: return whole;
    case OpKind::Qr:
    case OpKind::Eigh: return 2 * whole + 2 * columns;
    case OpKind::Svd: return 2 * whole + 3 * columns * columns + 3 * columns + rows;
    default: return 0;
  }
}

void factor_lu_panel(double* panel, int64_t rows, int64_t columns, int32_t* pivots) {
  Matrix matrix(panel, rows, columns);
  Eigen::Ref<Eigen::MatrixXd> block(matrix);
  int32_t exchanges = 0;
  Eigen::internal::partial_lu_impl<double, Eigen::ColMajor, int32_t>::unblocked_lu(block, pivots, exchanges);
}

bool factor_cholesky_block(double* block, int64_t size, int64_t row_stride) {
  Eigen::Map<Eigen::MatrixXd, 0, Eigen::OuterStride<>> lower(block, size, size, Eigen::OuterStride<>(row_stride));
  return Eigen::internal::llt_inplace<double, Eigen::Lower>::unblocked(lower) < 0;
}

void compute_qr(const MatrixCall& call, const ColumnLoops& loops) {
  const Index size = call.columns;
  Work work(call.work);
  Matrix a = work.matrix(call.rows, size), q = work.matrix(call.rows, size);
  Vector weights = work.vector(size), diagonal = work.vector(size);
  const double scale = load_scaled(call, a);
  for (Index k = 0; k < size; ++k) {
    const Reflection reflection = reflection_of(tail_of(a, k, k), diagonal[k]);
    reflection.apply(a, k + 1, loops);
    weights[k] = reflection.weight;
  }
  for (Index row = 0; row < size; ++row) {
    double* const r = call.result(1) + row * size;
    std::fill_n(r, row, 0);
    r[row] = diagonal[row] * scale;
    for (Index column = row + 1; column < size; ++column) r[column] = a(row, column) * scale;
  }
  multiply_reflections(a, weights, 0, q, loops);
  store(q, call.result(0));
}

void compute_eigh(const MatrixCall& call, const ColumnLoops& loops) {
  constexpr Index kMostSweeps = 30;  // for each value, as in Eigen's own solver
  const Index size = call.rows;
  const bool has_vectors = call.result(1) != nullptr;
  Work work(call.work);
  Matrix a = work.matrix(size, size), vectors = work.matrix(size, size);
  Vector values(call.result(0), size), below = work.vector(size - 1), weights = work.vector(size - 1);
  const double scale = load_scaled(call, a);
  Eigen::internal::tridiagonalization_inplace(a, weights);
  for (Index k = 0; k < size; ++k) values[k] = a(k, k);
  for (Index k = 0; k + 1 < size; ++k) below[k] = std::exchange(a(k + 1, k), 1);

  if (has_vectors) multiply_reflections(a, weights, 1, vectors, loops);
  if (Eigen::internal::computeFromTridiagonal_impl(values, below, kMostSweeps, has_vectors, vectors) !=
      Eigen::Success) {
    fill_with_nan(call.result(0), size);
    return fill_with_nan(call.result(1), size * size);
  }
  values *= scale;
  if (has_vectors) store(vectors, call.result(1));
}

void compute_svd(const MatrixCall& call, const ColumnLoops& loops) {
  const Index rows = call.rows, size = call.columns;
  Work work(call.work);
  Matrix a = work.matrix(rows, size), right_vectors = work.matrix(size, size);
  Vector values(call.result(1), size), above = work.vector(size - 1), sums = work.vector(rows);
  Vector left_weights = work.vector(size), right_weights = work.vector(size - 1);
  const double scale = load_scaled(call, a);
  for (Index k = 0; k < size; ++k) {
    const Reflection left = reflection_of(tail_of(a, k, k), values[k]);
    left.apply(a, k + 1, loops);
    left_weights[k] = left.weight;
    if (k + 1 == size) break;
    for (Index column = k + 1; column < size; ++column) right_vectors(column, k) = a(k, column);
    const Reflection right = reflection_of(tail_of(right_vectors, k + 1, k), above[k]);
    reflect_rows(right, a, k, sums.data(), loops);
    right_weights[k] = right.weight;
  }

  Matrix top = work.matrix(call.result(0) ? size : 0, size), v = work.matrix(call.result(2) ? size : 0, size);
  top.setIdentity();
  if (call.result(2)) multiply_reflections(right_vectors, right_weights, 1, v, loops);
  if (!BidiagonalSweeps(values, above, top, v, loops).run()) {
    fill_with_nan(call.result(0), rows * size);
    fill_with_nan(call.result(1), size);
    return fill_with_nan(call.result(2), size * size);
  }
  values *= scale;
  if (call.result(0)) {
    Matrix u = work.matrix(rows, size);
    u.setZero();
    for (Index k = 0; k < size; ++k) std::copy_n(&top(0, k), size, &u(0, k));
    for (Index k = size; k-- > 0;) Reflection{tail_of(a, k, k), left_weights[k]}.apply(u, 0, loops);
    store(u, call.result(0));
  }
  if (call.result(2)) std::copy_n(v.data(), v.size(), call.result(2));  // its columns are the rows of vh
}

}  // namespace cotan

// Both factorisations halve their columns until few are left, which suits every size of cache:
//
//   | first   beside |     1. Factorise the left half.
//   | below   rest   |     2. Solve for `beside` with the triangle in `first`.
//                          3. Subtract `below` times `beside` from `rest`, and factorise that.
#include "backends/cpu/lowerings/blocked_factors.h"

#include "ops/host_matrices.h"

namespace cotan::cpu {
namespace {

class BlockedLu {
 public:
  BlockedLu(const MatrixBlock<double>& a, int32_t* pivots, double* panel, const ProductResources& resources)
      : a_(a), pivots_(pivots), panel_(panel), resources_(resources) {}

  /// Factorises `count` columns, from the diagonal down.
  void factor(int64_t start, int64_t count) const {
    if (count <= kPanelColumns) return factor_panel(start, count);
    const int64_t left = first_half(count, kPanelColumns), cut = start + left, right = count - left;
    const MatrixBlock<double> beside = part_of(a_, start, cut, left, right);
    factor(start, left);
    solve_in_place({.square = read_only(part_of(a_, start, start, left, left)), .lower = true, .unit_diagonal = true},
                   beside, resources_);
    add_product(-1, read_only(part_of(a_, cut, start, a_.rows - cut, left)), read_only(beside),
                part_of(a_, cut, cut, a_.rows - cut, right), resources_.scratch, resources_.threads);
    factor(cut, right);
  }

 private:
  double* row_at(int64_t row) const { return a_.data + row * a_.row_stride; }

  /// Whole rows are exchanged at once. The columns that are not yet up to date get the same updates either way.
  void factor_panel(int64_t start, int64_t count) const {
    const int64_t height = a_.rows - start;
    copy_transposed(row_at(start) + start, a_.row_stride, height, count, panel_, height);
    factor_lu_panel(panel_, height, count, pivots_ + start);
    for (int64_t row = start; row < start + count; ++row) {
      pivots_[row] += static_cast<int32_t>(start);
      if (pivots_[row] != row) std::swap_ranges(row_at(row), row_at(row) + a_.columns, row_at(pivots_[row]));
    }
    copy_transposed(panel_, height, count, height, row_at(start) + start, a_.row_stride);
  }

  MatrixBlock<double> a_;
  int32_t* pivots_;
  double* panel_;
  ProductResources resources_;
};

/// Subtracts x^T x from the upper triangle of a square, and from little of the lower.
void subtract_gram(const MatrixBlock<const double>& x, const MatrixBlock<double>& square,
                   const ProductResources& resources) {
  constexpr int64_t kWholeSquare = 64;  // smaller products would lose more than the half that they spare
  if (square.rows <= kWholeSquare)
    return add_product(-1, transpose_of(x), x, square, resources.scratch, resources.threads);
  const int64_t cut = first_half(square.rows, kSmallTriangle), rest = square.rows - cut;
  const MatrixBlock<const double> left = part_of(x, 0, 0, x.rows, cut), right = part_of(x, 0, cut, x.rows, rest);
  subtract_gram(left, part_of(square, 0, 0, cut, cut), resources);
  add_product(-1, transpose_of(left), right, part_of(square, 0, cut, cut, rest), resources.scratch, resources.threads);
  subtract_gram(right, part_of(square, cut, cut, rest, rest), resources);
}

}  // namespace

void factor_lu_by_blocks(const MatrixBlock<double>& a, int32_t* pivots, double* panel,
                         const ProductResources& resources) {
  BlockedLu(a, pivots, panel, resources).factor(0, a.columns);
}

bool factor_cholesky_by_blocks(const MatrixBlock<double>& a, const ProductResources& resources) {
  if (a.rows <= kSmallTriangle) return factor_cholesky_block(a.data, a.rows, a.row_stride);
  const int64_t cut = first_half(a.rows, kSmallTriangle), remaining = a.rows - cut;
  const MatrixBlock<double> first = part_of(a, 0, 0, cut, cut), beside = part_of(a, 0, cut, cut, remaining),
                            rest = part_of(a, cut, cut, remaining, remaining);
  if (!factor_cholesky_by_blocks(first, resources)) return false;
  solve_in_place({.square = transpose_of(read_only(first)), .lower = true, .unit_diagonal = false}, beside, resources);
  subtract_gram(read_only(beside), rest, resources);
  return factor_cholesky_by_blocks(rest, resources);
}

}  // namespace cotan::cpu

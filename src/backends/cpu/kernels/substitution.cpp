// Halves a triangle until it is small, and substitutes in that with a strip of the right sides in registers.
//
//   | first        |   | x1 |   | b1 |     x1 = first \ b1
//   | between last | . | x2 | = | b2 |     x2 = last \ (b2 - between x1)
#include "backends/cpu/kernels/substitution.h"

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/substitution.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Solves for the `Vectors` vectors of right sides from `column` on.
template <int Vectors, class Tag>
HWY_INLINE void substitute_strip(Tag tag, const TriangularBlock& triangle, const MatrixBlock<double>& sides,
                                 int64_t column) {
  constexpr int64_t kWidth = hn::MaxLanes(Tag());
  // An upper triangle is a lower one, read backwards from its last row and column.
  const MatrixBlock<const double>& square = triangle.square;
  const int64_t size = square.rows, first = triangle.lower ? 0 : size - 1, direction = triangle.lower ? 1 : -1;
  const int64_t row_stride = direction * square.row_stride, column_stride = direction * square.column_stride;
  const double* const data = square.data + first * (square.row_stride + square.column_stride);
  double* const x = sides.data + first * sides.row_stride + column;
  const int64_t pitch = direction * sides.row_stride;
  for (int64_t row = 0; row < size; ++row) {
    const double* const factors = data + row * row_stride;
    hn::Vec<Tag> rest[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) rest[vector] = hn::LoadU(tag, x + row * pitch + vector * kWidth);
    for (int64_t known = 0; known < row; ++known) {
      const auto factor = hn::Set(tag, factors[known * column_stride]);
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        rest[vector] = hn::NegMulAdd(factor, hn::LoadU(tag, x + known * pitch + vector * kWidth), rest[vector]);
    }
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      if (!triangle.unit_diagonal) rest[vector] = hn::Div(rest[vector], hn::Set(tag, factors[row * column_stride]));
      hn::StoreU(rest[vector], tag, x + row * pitch + vector * kWidth);
    }
  }
}

void substitute(const TriangularBlock& triangle, const MatrixBlock<double>& sides) {
  constexpr hn::ScalableTag<double> kWhole;
  constexpr int64_t kWidth = hn::MaxLanes(kWhole);
  constexpr int kWideStrip = 8;  // two multiply-adds start in each cycle, and take four
  int64_t column = 0;
  for (; column + kWideStrip * kWidth <= sides.columns; column += kWideStrip * kWidth)
    substitute_strip<kWideStrip>(kWhole, triangle, sides, column);
  for (; column + 2 * kWidth <= sides.columns; column += 2 * kWidth)
    substitute_strip<2>(kWhole, triangle, sides, column);
  for (; column + 2 <= sides.columns; column += 2)
    substitute_strip<1>(hn::CappedTag<double, 2>(), triangle, sides, column);
  if (column < sides.columns) substitute_strip<1>(hn::CappedTag<double, 1>(), triangle, sides, column);
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void solve_in_place(const TriangularBlock& triangle, const MatrixBlock<double>& sides,
                    const ProductResources& resources) {
  struct Half {
    int64_t start, size;
  };
  if (sides.rows <= kSmallTriangle) return COTAN_DISPATCH(active_isa(), substitute)(triangle, sides);
  const int64_t cut = first_half(sides.rows, kSmallTriangle);
  Half first{0, cut}, last{cut, sides.rows - cut};
  if (!triangle.lower) std::swap(first, last);

  const auto rows_of = [&](Half half) { return part_of(sides, half.start, 0, half.size, sides.columns); };
  const auto block_of = [&](Half rows, Half columns) {
    return part_of(triangle.square, rows.start, columns.start, rows.size, columns.size);
  };
  solve_in_place({block_of(first, first), triangle.lower, triangle.unit_diagonal}, rows_of(first), resources);
  add_product(-1, block_of(last, first), read_only(rows_of(first)), rows_of(last), resources.scratch,
              resources.threads);
  solve_in_place({block_of(last, last), triangle.lower, triangle.unit_diagonal}, rows_of(last), resources);
}

}  // namespace cotan::cpu
#endif

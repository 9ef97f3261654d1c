#include "backends/cpu/kernels/gemm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/kernel_testing.h"

namespace cotan::cpu {
namespace {

int64_t extent(int64_t size, int64_t stride) { return std::max<int64_t>(0, size - 1) * stride; }

/// Checks a shape whose C is dense, with B as it is and, where it is shared by the batch, packed.
void check(GemmShape shape) {
  SCOPED_TRACE(testing::Message() << shape.m << " x " << shape.n << " x " << shape.k << ", strides " << shape.a.row
                                  << " " << shape.a.column << ", " << shape.b.row << " " << shape.b.column);
  const auto [m, n, k, a_strides, b_strides, c_row_stride, batch, layout, type, may_pair] = shape;
  std::vector<std::pair<int64_t, int64_t>> starts{{0, 0}};
  for (const BatchAxis& axis : batch) {
    const auto outer = std::exchange(starts, {});
    for (const auto& [a, b] : outer)
      for (int64_t i = 0; i < axis.size; ++i) starts.emplace_back(a + i * axis.a_stride, b + i * axis.b_stride);
  }
  const auto [last_a, last_b] = starts.empty() ? std::pair<int64_t, int64_t>() : starts.back();
  const Fenced a(last_a + extent(m, a_strides.row) + extent(k, a_strides.column) + 1, 1);
  const Fenced b(last_b + extent(k, b_strides.row) + extent(n, b_strides.column) + 1, 2);
  std::vector<double> expected;
  for (const auto& [a_start, b_start] : starts) {
    for (int64_t at = 0; at < m * n; ++at) {
      const float *row = a + a_start + at / n * a_strides.row, *column = b + b_start + at % n * b_strides.column;
      double sum = 0;
      for (int64_t i = 0; i < k; ++i) sum += static_cast<double>(row[i * a_strides.column]) * column[i * b_strides.row];
      expected.push_back(sum);
    }
  }
  const auto check_plan = [&](const float* right, int threads) {
    const Gemm gemm(shape, threads);
    check_with_epilogues(expected, shape.n, threads, 5e-5, [&](float* c, const Epilogue& epilogue) {
      gemm.run(a, right, c, epilogue, scratch_of(gemm.scratch_bytes()));
    });
  };
  const bool is_shared = last_b == 0;
  on_every_isa([&](int threads) {
    shape.b_layout = MatrixLayout::Strided;
    check_plan(b, threads);
    if (!is_shared) return;
    const Fenced panels(packed_matrix_elements({shape.k, shape.n, shape.b}));
    pack_matrix({shape.k, shape.n, shape.b}, b, panels, threads);
    shape.b_layout = MatrixLayout::Packed;
    check_plan(panels, threads);
  });
}

TEST(Gemm, MatchesAPlainLoopInEveryOrientation) {
  const int64_t sizes[][3] = {{0, 5, 3},     {4, 0, 3},    {5, 7, 0},    {1, 1, 1},      {1, 320, 130},
                              {1, 1, 3000},  {3, 67, 600}, {11, 96, 70}, {37, 41, 43},   {901, 3, 19},
                              {1700, 16, 9}, {7, 5, 9001}, {9, 1100, 7}, {29, 230, 530}, {205, 33, 40}};
  for (const auto& [m, n, k] : sizes)
    for (const MatrixStrides a : {MatrixStrides{k, 1}, MatrixStrides{1, m}})
      for (const MatrixStrides b : {MatrixStrides{n, 1}, MatrixStrides{1, k}}) check({m, n, k, a, b, n});
}

TEST(Gemm, CoversEveryTileSize) {
  for (int64_t m = 1; m <= 7; ++m)
    for (const int64_t n : {3, 4, 8, 12, 16, 21, 32, 48, 61, 64}) check({m, n, 6, {6, 1}, {n, 1}, n});
}

TEST(Gemm, OneRowTakesAnyNumberOfPanelsSideBySide) {
  for (const int64_t n : {256, 257, 1601}) check({1, n, 131, {131, 1}, {n, 1}, n});
}

TEST(Gemm, FollowsAnyStridesAndBroadcastsBatches) {
  check({13, 19, 23, {50, 2}, {3, 70}, 19});
  check({13, 19, 23, {0, 1}, {1, 0}, 19});
  check({13, 19, 23, {23, 1}, {19, 1}, 19, {{2, 0, 500, 741}, {3, 300, 0, 247}}});
  check({13, 19, 23, {23, 1}, {19, 1}, 19, {{2, 300, 0, 741}, {3, 0, 500, 247}}});
  check({33, 40, 50, {1, 33}, {40, 1}, 40, {{3, 1700, 0, 2640}, {2, 0, 0, 1320}}});
  check({3, 5, 4000, {1, 20}, {5, 1}, 5, {{3, 3, 20000, 15}}});
  check({2, 2, 2, {2, 1}, {2, 1}, 2, {{0, 4, 4, 4}}});
}

TEST(Gemm, WritesOnlyItsOwnColumnsOfAWiderResult) {
  on_every_isa([](int threads) {
    const Fenced ones(200 * 200, 1, 0, 1), c(50 * 31, 1, 0, -1);
    const Gemm gemm({50, 27, 200, {200, 1}, {200, 1}, 31}, threads);
    gemm.run(ones, ones, c, {}, scratch_of(gemm.scratch_bytes()));
    std::vector<double> expected(50 * 31);
    for (size_t at = 0; at < expected.size(); ++at) expected[at] = at % 31 < 27 ? 200 : -1;
    expect_close("c", c, expected, 0);
  });
}

}  // namespace
}  // namespace cotan::cpu

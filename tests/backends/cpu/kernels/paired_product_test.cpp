#include "backends/cpu/kernels/paired_product.h"

#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/kernels/kernel_testing.h"

namespace cotan::cpu {
namespace {

/// Dense operands, whose elements a test may change.
struct Operands {
  PairedShape shape;
  Fenced a, b;

  Operands(int64_t rows, int64_t columns, int64_t depth)
      : shape{.rows = rows, .columns = columns, .depth = depth, .a_row_stride = depth, .c_pitch = columns},
        a(rows * depth, 1),
        b(depth * columns, 2, 0.25) {}

  double plain_sum(int64_t at) const {
    const float *row = a + at / shape.columns * shape.depth, *column = b + at % shape.columns;
    double sum = 0;
    for (int64_t k = 0; k < shape.depth; ++k) sum += double{row[k]} * column[k * shape.columns];
    return sum;
  }

  std::vector<double> plain_product() const {
    std::vector<double> c(shape.rows * shape.columns);
    for (int64_t at = 0; at < std::ssize(c); ++at) c[at] = plain_sum(at);
    return c;
  }

  void multiply(float* c, const Epilogue& epilogue, int threads) const {
    const int64_t width = microkernels(active_isa()).panel_columns;
    const auto decode = [&](const PanelBlock& block, float* panels) {
      for (int64_t k = 0; k < block.depth; ++k)
        for (int64_t j = 0; j < block.columns; ++j)
          panels[(j / width * block.depth + k) * width + j % width] =
              b[(block.first_depth + k) * shape.columns + block.first_column + j];
    };
    const PairedProduct product(shape, threads);
    product.run(a, {.decode = decode}, c, epilogue, scratch_of(product.scratch_bytes()));
  }
};

TEST(PairedProduct, MatchesAPlainLoopOverSeveralBlocksAndSlabs) {
  const int64_t sizes[][3] = {{1, 16, 16},    {13, 48, 336}, {1051, 16, 32},
                              {203, 80, 400}, {7, 208, 400}, {31, 32, 33008}};
  for (const auto& [rows, columns, depth] : sizes) {
    const Operands operands(rows, columns, depth);
    const std::vector<double> expected = operands.plain_product();
    const double tolerance = depth > 2000 ? 1e-4 : 2e-5;
    on_every_isa([&](int threads) {
      if (!PairedProduct::takes(operands.shape)) return;
      check_with_epilogues(expected, operands.shape.columns, threads, tolerance,
                           [&](float* c, const Epilogue& epilogue) { operands.multiply(c, epilogue, threads); });
    });
  }
}

TEST(PairedProduct, CoversAResultThatIsWiderAndTallerThanASlab) {
  const Operands operands(2051, 2064, 16);
  if (!PairedProduct::takes(operands.shape)) GTEST_SKIP() << "its panels are too wide";
  const Fenced c(operands.shape.rows * operands.shape.columns);
  operands.multiply(c, {}, 2);
  for (int64_t at = c.size() - 1; at >= 0; at -= 97) ASSERT_NEAR(c[at], operands.plain_sum(at), 2e-5) << at;
}

TEST(PairedProduct, ReadsBothOperandsInEitherOrientation) {
  const int64_t sizes[][3] = {{3, 16, 16}, {171, 48, 400}, {22, 208, 48}};
  for (const auto& [rows, columns, depth] : sizes) {
    const Operands operands(rows, columns, depth);
    const std::vector<double> expected = operands.plain_product();
    const Fenced a(rows * depth), b(depth * columns);
    for (int64_t at = 0; at < a.size(); ++at) a[at % depth * rows + at / depth] = operands.a[at];
    for (int64_t at = 0; at < b.size(); ++at) b[at % columns * depth + at / columns] = operands.b[at];
    for (const int transposed : {0b00, 0b01, 0b10, 0b11}) {
      PairedShape shape = operands.shape;
      shape.b_depth_stride = columns;
      if (transposed & 1) shape.a_row_stride = 1, shape.a_depth_stride = rows;
      if (transposed & 2) shape.b_depth_stride = 1, shape.b_column_stride = depth;
      const float *left = transposed & 1 ? a : operands.a, *right = transposed & 2 ? b : operands.b;
      on_every_isa([&](int threads) {
        if (!PairedProduct::takes(shape)) return;
        const PairedProduct product(shape, threads);
        check_with_epilogues(expected, shape.columns, threads, 2e-5, [&](float* c, const Epilogue& epilogue) {
          product.run(left, right, c, epilogue, scratch_of(product.scratch_bytes()));
        });
      });
    }
  }
}

TEST(PairedProduct, EachRowAndColumnIsAccurateAtItsOwnScale) {
  constexpr int64_t kColumns = 16, kDepth = 320;
  const std::vector<float> scales{1, 1e-15F, 1e15F, 0, NAN, 1e-3F, 300};
  const auto scale_of = [&](int64_t index) { return scales[index % std::ssize(scales)]; };
  const Operands operands(std::ssize(scales), kColumns, kDepth);
  for (int64_t at = 0; at < operands.a.size(); ++at) operands.a[at] *= scale_of(at / kDepth);
  for (int64_t at = 0; at < operands.b.size(); ++at) operands.b[at] *= scale_of(at % kColumns);
  const std::vector<double> expected = operands.plain_product();
  on_every_isa([&](int threads) {
    if (!PairedProduct::takes(operands.shape)) return;
    const Fenced c(std::ssize(expected));
    operands.multiply(c, {}, threads);
    for (int64_t at = 0; at < c.size(); ++at) {
      const double scale = double{scale_of(at / kColumns)} * scale_of(at % kColumns);
      if (std::isnan(scale)) {
        EXPECT_TRUE(std::isnan(c[at])) << at;
      } else {
        EXPECT_NEAR(c[at], expected[at], 1e-5 * scale) << at;
      }
    }
  });
}

// An optimizer that divides by a gradient's size would make a whole step of any noise there.
TEST(PairedProduct, ARowAndAColumnThatNeverMeetGiveExactlyZero) {
  constexpr int64_t kRows = 5, kColumns = 16, kDepth = 320;
  for (const int64_t border : {1, 160, 300}) {
    const Operands operands(kRows, kColumns, kDepth);
    for (int64_t row = 0; row < kRows; ++row) std::fill_n(operands.a + row * kDepth, border, 0);
    std::fill_n(operands.b + border * kColumns, (kDepth - border) * kColumns, 0);
    on_every_isa([&](int threads) {
      if (!PairedProduct::takes(operands.shape)) return;
      const Fenced c(kRows * kColumns);
      operands.multiply(c, {}, threads);
      expect_close("c", c, std::vector<double>(c.size()), 0);
    });
  }
}

TEST(PairedProduct, AnOutlierReachesOnlyTheResultsThatDependOnIt) {
  constexpr int64_t kRows = 12, kColumns = 32, kDepth = 320, kRow = 6, kColumn = 11, kStep = 77;
  for (const float outlier : {1e6F, -1e30F, INFINITY}) {
    for (const bool is_in_a : {true, false}) {
      const Operands operands(kRows, kColumns, kDepth);
      (is_in_a ? operands.a[kRow * kDepth + kStep] : operands.b[kStep * kColumns + kColumn]) = outlier;
      for (int64_t other = 0; other < (is_in_a ? kColumns : kRows); other += 2)
        (is_in_a ? operands.b[kStep * kColumns + other] : operands.a[other * kDepth + kStep]) = 0;
      const std::vector<double> expected = operands.plain_product();
      on_every_isa([&](int threads) {
        if (!PairedProduct::takes(operands.shape)) return;
        const Fenced c(std::ssize(expected));
        operands.multiply(c, {}, threads);
        for (int64_t at = 0; at < c.size(); ++at) {
          const bool is_same = std::isnan(expected[at]) ? std::isnan(c[at]) : c[at] == expected[at];
          const double error = std::abs(c[at] - expected[at]) / (1 + std::abs(expected[at]));
          ASSERT_TRUE(is_same || error < 2e-5) << c[at] << " for " << expected[at] << " beside " << outlier;
        }
      });
    }
  }
}

// They leave the other elements ordinary, but their product is thousands of times any result that misses them.
TEST(PairedProduct, TwoOutliersSideBySideCostOtherResultsNoAccuracy) {
  constexpr int64_t kRows = 5, kColumns = 16, kDepth = 384;
  for (const bool is_in_a : {true, false}) {
    for (const int64_t step : {76, 78}) {
      const Operands operands(kRows, kColumns, kDepth);
      for (int64_t k = step; k < step + 2; ++k) {
        for (int64_t row = 0; row < kRows; ++row) operands.a[row * kDepth + k] = is_in_a ? 301.7F : 0;
        std::fill_n(operands.b + k * kColumns, kColumns, is_in_a ? 0 : 75.3F);
      }
      on_every_isa([&](int threads) {
        if (!PairedProduct::takes(operands.shape)) return;
        const Fenced c(kRows * kColumns);
        operands.multiply(c, {}, threads);
        expect_close("c", c, operands.plain_product());
      });
    }
  }
}

}  // namespace
}  // namespace cotan::cpu

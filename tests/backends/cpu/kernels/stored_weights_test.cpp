// Products and convolutions whose weights are stored otherwise than as plain f32: in 16 bits, packed, or encoded.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/kernel_testing.h"
#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {
namespace {

constexpr DType kTypes[] = {DType::F32, DType::F16, DType::BF16};

double value_of(uint16_t bits, DType dtype) {
  if (dtype == DType::BF16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double sign = bits >> 15 ? -1 : 1;
  if (exponent == 31) return fraction == 0 ? sign * HUGE_VAL : NAN;
  return sign * (exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25));
}

/// Seeded weights below 1/4 in size, both as stored and in f32.
class Weights {
 public:
  Weights(int64_t count, DType dtype) : values(count, 2, 0.25f), dtype_(dtype), halves_(ceil_div(count, 2)) {
    if (dtype == DType::F32) return;
    const uint16_t quarter = dtype == DType::F16 ? 0x3400 : 0x3E80;
    for (int64_t index = 0; index < count; ++index) {
      const auto noise = std::bit_cast<uint32_t>(values[index]);
      set(index, (quarter - 1 - (noise >> 3 & 0x3FF)) | (noise >> 16 & 0x8000));
    }
  }

  void set(int64_t index, uint16_t bits) {
    std::memcpy(static_cast<char*>(stored()) + 2 * index, &bits, 2);
    values[index] = static_cast<float>(value_of(bits, dtype_));
  }

  size_t bytes() const { return values.size() * size_of(dtype_); }
  /// They end at the fence.
  void* stored() const {
    float* const end = dtype_ == DType::F32 ? values + values.size() : halves_ + halves_.size();
    return reinterpret_cast<char*>(end) - bytes();
  }

  void expect_to_be_written_by(const std::function<void(void*)>& unpack) const {
    std::vector<float> copy(values.size() + 1, NAN);
    unpack(copy.data());
    EXPECT_EQ(std::memcmp(copy.data(), stored(), bytes()), 0);
  }

  Fenced values;

 private:
  DType dtype_;
  Fenced halves_;
};

std::vector<double> plain_product(const GemmShape& shape, const float* a, const float* b) {
  std::vector<double> c(shape.m * shape.n);
  for (int64_t at = 0; at < std::ssize(c); ++at)
    for (int64_t k = 0; k < shape.k; ++k)
      c[at] += double{a[at / shape.n * shape.a.row + k * shape.a.column]} *
               b[k * shape.b.row + at % shape.n * shape.b.column];
  return c;
}

/// Checks each layout of B against the plain sum, and that packing has an inverse.
void check_layouts(GemmShape shape, const float* a, const Weights& b, double tolerance) {
  const std::vector<double> expected = plain_product(shape, a, b.values);
  const Matrix plain{shape.k, shape.n, shape.b, shape.b_type};
  const Matrix transposed{shape.n, shape.k, {shape.b.column, shape.b.row}, shape.b_type};
  on_every_isa([&](int threads) {
    for (const MatrixLayout layout : {MatrixLayout::Strided, MatrixLayout::Packed, MatrixLayout::PackedTranspose}) {
      SCOPED_TRACE(testing::Message() << "layout " << static_cast<int>(layout));
      const Matrix& matrix = layout == MatrixLayout::PackedTranspose ? transposed : plain;
      const Fenced packed(packed_matrix_elements(matrix) * static_cast<int64_t>(size_of(shape.b_type)) / 4);
      pack_matrix(matrix, b.stored(), packed, threads);
      b.expect_to_be_written_by([&](void* to) { unpack_matrix(matrix, packed, to); });
      shape.b_layout = layout;
      const Gemm gemm(shape, threads);
      const void* const right = layout == MatrixLayout::Strided ? b.stored() : static_cast<float*>(packed);
      check_with_epilogues(expected, shape.n, threads, tolerance, [&](float* c, const Epilogue& epilogue) {
        gemm.run(a, right, c, epilogue, scratch_of(gemm.scratch_bytes()));
      });
    }
  });
}

void check_product(int64_t m, int64_t n, int64_t k, DType dtype, bool is_by_rows) {
  SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k << ", type " << static_cast<int>(dtype)
                                  << ", by rows " << is_by_rows);
  const MatrixStrides a = is_by_rows ? MatrixStrides{k, 1} : MatrixStrides{1, m};
  const MatrixStrides b = is_by_rows ? MatrixStrides{n, 1} : MatrixStrides{1, k};
  check_layouts({.m = m, .n = n, .k = k, .a = a, .b = b, .c_row_stride = n, .b_type = dtype}, Fenced(m * k, 1),
                Weights(k * n, dtype), 5e-5);
}

TEST(StoredWeights, ProductsMatchAPlainLoopForEveryStripAndRaggedPanel) {
  for (const DType dtype : kTypes)
    for (int64_t m = 1; m <= kFewRows + 2; ++m)
      check_product(m, 5 * m - 4, 36 - m, dtype, m % 2 == (dtype == DType::F16));
}

TEST(StoredWeights, OneRowTakesPanelsSideBySide) {
  for (const DType dtype : kTypes) check_product(1, 331, 37, dtype, true);
}

TEST(StoredWeights, LargeProductsMatchAPlainLoop) {
  const int64_t sizes[][3] = {{5, 7, 0},      {1, 330, 1030}, {2, 5, 9001}, {11, 96, 600},
                              {19, 20, 4200}, {29, 150, 530}, {205, 33, 40}};
  for (const auto& [m, n, k] : sizes)
    for (const DType dtype : kTypes)
      for (const bool is_by_rows : {true, false}) check_product(m, n, k, dtype, is_by_rows);
}

TEST(StoredWeights, ProductsThatMayPairMatchAPlainLoop) {
  constexpr int64_t kRows = 97, kColumns = 208, kDepth = 336;
  for (const DType dtype : {DType::F32, DType::BF16}) {
    check_layouts({.m = kRows,
                   .n = kColumns,
                   .k = kDepth,
                   .a = {kDepth, 1},
                   .b = {kColumns, 1},
                   .c_row_stride = kColumns,
                   .b_type = dtype,
                   .may_pair = true},
                  Fenced(kRows * kDepth, 1), Weights(kDepth * kColumns, dtype), 5e-5);
  }
}

TEST(StoredWeights, EverySixteenBitValueReachesTheResultExactly) {
  constexpr int64_t kPatterns = 1 << 16;
  for (const DType dtype : {DType::F16, DType::BF16}) {
    Weights b(kPatterns, dtype);
    for (int64_t bits = 0; bits < kPatterns; ++bits) b.set(bits, bits);
    for (const int64_t m : {int64_t{1}, kFewRows + 1}) {
      const GemmShape shape{
          .m = m, .n = kPatterns, .k = 1, .a = {1, 1}, .b = {kPatterns, 1}, .c_row_stride = kPatterns, .b_type = dtype};
      const Fenced ones(m, 1, 0, 1);
      const std::vector<double> expected = plain_product(shape, ones, b.values);
      on_every_isa([&](int threads) {
        const Gemm gemm(shape, threads);
        const Fenced c(m * kPatterns);
        gemm.run(ones, b.stored(), c, {}, scratch_of(gemm.scratch_bytes()));
        expect_close("c", c, expected, 0);
      });
    }
  }
}

/// Against the same algorithm on the same values in f32.
void check_convolution(const ConvolutionShape& shape, DType dtype, bool has_nan = false) {
  SCOPED_TRACE(testing::Message() << shape.in_channels << " to " << shape.out_channels << ", type "
                                  << static_cast<int>(dtype));
  Weights w(shape.out_channels * shape.in_channels / shape.groups * kernel_taps(shape.window), dtype);
  if (has_nan) w.set(100, 0x7FFF);
  const int64_t x = shape.batch * input_pixels(shape.window) * shape.in_channels;
  const int64_t y = shape.batch * output_pixels(shape.window) * shape.out_channels;
  on_every_isa([&](int threads) {
    for (const ConvolutionPass pass : {ConvolutionPass::Forward, ConvolutionPass::InputGradient}) {
      const bool is_forward = pass == ConvolutionPass::Forward;
      const Fenced source(is_forward ? x : y, 1), expected(is_forward ? y : x), result(expected.size());
      const Convolution plain(shape, pass, false, threads), plan(shape, pass, true, threads, dtype);
      plain.run(source, w.values, expected, {}, scratch_of(plain.scratch_bytes()));
      const Fenced packed(plan.packed_floats());
      plan.pack_weights(w.stored(), packed);
      plan.run(source, packed, result, {}, scratch_of(plan.scratch_bytes()));
      expect_close(plan.algorithm(), result, {expected + 0, expected + expected.size()});
      ASSERT_TRUE(plan.can_unpack());
      w.expect_to_be_written_by([&](void* to) { plan.unpack_weights(packed, to); });
    }
  });
}

/// Padded by one.
Window square(int64_t side, int64_t kernel, int64_t stride) {
  const WindowAxis axis{side, (side + 2 - kernel) / stride + 1, kernel, stride, 1, 1};
  return {WindowAxis{}, axis, axis};
}

TEST(StoredWeights, ConvolutionsPackEachTypeAndGiveItBack) {
  for (const DType dtype : kTypes) {
    check_convolution({2, 5, 19, 1, square(9, 3, 2)}, dtype);
    check_convolution({1, 12, 9, 3, square(3, 4, 1)}, dtype);
    check_convolution({1, 35, 67, 1, square(12, 3, 1)}, dtype, dtype == DType::F16);  // Winograd, late
    check_convolution({1, 33, 35, 1, square(24, 3, 1)}, dtype, dtype == DType::BF16);
    check_convolution({1, 33, 83, 1, {{{}, {}, {120, 114, 7}}}}, dtype, dtype == DType::F16);  // along a line
  }
  check_convolution({2, 19, 19, 19, square(7, 3, 1)}, DType::F32);
}

TEST(StoredWeights, APackingThatDropsTapsHasNoInverse) {
  EXPECT_FALSE(Convolution({1, 4, 8, 1, square(1, 3, 2)}, ConvolutionPass::InputGradient, true, 1).can_unpack());
}

TEST(StoredWeights, ADecoderIsAskedOnlyForWholeGrains) {
  const int64_t sizes[][3] = {{3, 5, 4000}, {20, 300, 700}};
  for (const auto& [m, n, k] : sizes) {
    const GemmShape shape{.m = m, .n = n, .k = k, .a = {k, 1}, .b = {n, 1}};
    const Fenced a(m * k, 1), b(k * n, 2, 0.25f);
    const std::vector<double> expected = plain_product(shape, a, b);
    on_every_isa([&](int threads) {
      constexpr Grain kGrain{.depth = 96, .columns = 32};
      const Microkernels& kernels = microkernels(active_isa());
      const auto decode = [&](const PanelBlock& block, float* panels) {
        EXPECT_EQ(block.first_depth % kGrain.depth, 0);
        EXPECT_EQ(block.first_column % kGrain.columns, 0);
        std::vector<int64_t> offsets(block.depth);
        IndexMap{{shape.k, shape.n}}.fill(block.first_depth, block.depth, offsets.data());
        kernels.pack({b + block.first_column, offsets.data(), block.depth, block.columns, 1}, panels,
                     block.depth * kernels.panel_columns);
      };
      const Product product({.a_rows = {{shape.m, shape.k}},
                             .a_depth = {{shape.k, 1}},
                             .columns = shape.n,
                             .c_rows = {{shape.m, shape.n}},
                             .b_grain = kGrain},
                            threads);
      check_with_epilogues(expected, shape.n, threads, 5e-5, [&](float* c, const Epilogue& epilogue) {
        product.run(a, PanelSource{decode}, c, epilogue, scratch_of(product.scratch_floats() * sizeof(float)));
      });
    });
  }
}

}  // namespace
}  // namespace cotan::cpu
